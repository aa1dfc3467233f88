"""What the commands share. Each module here adds its own to `app`."""

import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TextIO, TypeVar

import click
from click import FloatRange, IntRange, option

from fedge import display, logs
from fedge.api import Fleet
from fedge_coordinator.asking import WAIT
from fedge_coordinator.expiry import LIFE
from fedge_coordinator.status import Status
from fedge_core.errors import FedgeError
from fedge_core.logs import FORMAT_VARIABLE

PATH = click.Path(path_type=Path)
LONGEST_TOKEN = 1 << 16  # characters
Command = TypeVar("Command", bound=Callable[..., None])

FLEET = option(
    "--dir",
    "fleet",
    required=True,
    metavar="DIR",
    callback=lambda _, __, folder: Fleet(folder),
    help="The fleet's folder: keys, devices and runs.",
)
SET = option("--set", "overrides", multiple=True, metavar="SECTION.KEY=VALUE", help="Override a key of the job.")
AGAIN = option("--again", is_flag=True, help="Start a new run even if this job already has one.")
RUN = option("--run", type=IntRange(1, 10**9), metavar="N", help="The run's number, if not the latest.")
BROKER = option("--broker", metavar="URL", help="The MQTT broker, such as mqtts://user@host?ca=ca.pem.")
EXPIRES = option(
    "--expires", default=LIFE, show_default=True, metavar="TIME", help="An unused token's life: 12h, 90d, never."
)
WAITING = option(
    "--wait", type=FloatRange(0), default=WAIT, show_default=True, metavar="SECONDS", help="For the next reply."
)
JSON = option("--json", "as_json", is_flag=True, help="Print JSON.")
LOG_FORMAT = option(
    "--log-format",
    type=click.Choice(["text", "json"]),
    envvar=FORMAT_VARIABLE,
    show_envvar=True,
    is_eager=True,
    expose_value=False,
    callback=lambda _, __, kind: logs.choose(kind),
    help="Of standard error [default: text].",
)


def _token_in(context: click.Context, _: object, file: TextIO | None) -> None:
    """`--join-file` is read first, and then stands in for `--join`."""
    context.meta["token"] = file and (file.read(LONGEST_TOKEN).strip() or context.fail(f"{file.name} holds no token"))


def _token(context: click.Context, _: object, token: str | None) -> str | None:
    if token and context.meta["token"]:
        context.fail("give the token once: by --join or FEDGE_TOKEN, or else by --join-file or FEDGE_TOKEN_FILE")
    return token or context.meta["token"]


def joining(command: Command) -> Command:
    """The options that give a token, which reaches the command as `join`."""
    by_file = option(
        "--join-file",
        type=click.File(encoding="utf-8-sig", errors="replace"),
        metavar="FILE|-",
        envvar="FEDGE_TOKEN_FILE",
        show_envvar=True,
        is_eager=True,
        expose_value=False,
        callback=_token_in,
        help="A file that holds the token, which keeps it out of `ps`.",
    )
    as_text = option(
        "--join", metavar="TOKEN", envvar="FEDGE_TOKEN", show_envvar=True, callback=_token, help="From `fedge enroll`."
    )
    return as_text(by_file(command))


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="fedge", message="%(version)s")
def app() -> None:
    """Federated learning for edge boards: train over MQTT, test on unseen sites, export to ONNX."""


def print_lines(lines: Iterable[str]) -> None:
    for line in lines:
        print(line)
    sys.stdout.flush()


def conclude(status: Status) -> None:
    print_lines(display.summary(status)[status.state != "done" :] if status.round or status.state == "done" else [])
    if status.state != "done":
        raise FedgeError(f"run {status.run} did not finish: {status.detail}")
