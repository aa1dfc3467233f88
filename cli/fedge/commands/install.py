"""The commands that make fedge a service of the machine."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
from click import FloatRange, argument, option

from fedge.commands import PATH, app, print_lines
from fedge.commands.agent import agent
from fedge.commands.fleet import coordinator
from fedge.commands.gateway import gateway

OF_COORDINATOR = "broker", "listen", "dashboard", "log_format"  # the options that a service takes
ROOT = option("--root", type=PATH, default="/", metavar="FOLDER", help="Another system's root; nothing is started.")
USER = option("--user", metavar="NAME", help="Run as this user, in place of a new one of its own.")
WAIT = option(
    "--wait",
    type=FloatRange(0, 3600),
    default=15,
    show_default=True,
    metavar="SECONDS",
    help="For the broker and the coordinator. With 0 the service joins by itself, later.",
)


@app.group()
def install() -> None:
    """Set up a systemd service, and start it.

    It needs root. Run it again to change options, or after an upgrade.
    """


def _like(command: click.Command, *left_out: str) -> Callable[[Callable[..., None]], click.Command]:
    """A subcommand with the name and options of the command that the service runs."""
    shared = [each for each in command.params if each.name not in left_out]
    return install.command(command.name, params=shared)


@_like(agent, "dir")
@USER
@WAIT
@ROOT
def install_agent(
    root: Path, user: str | None, wait: float, join: str | None, data: str | None, broker: str | None, **options: Any
) -> None:
    """Join a fleet, and run the agent as a service.

    Its folder is /var/lib/fedge-agent. Every option is remembered.
    """
    from fedge import installing, systemd

    print_lines(installing.install_agent(systemd.Unit("agent", root), user, wait, join, data, broker, options))


@_like(gateway, "dir")
@USER
@WAIT
@ROOT
def install_gateway(root: Path, join: str | None, **options: Any) -> None:
    """Join a fleet, and run a gateway as a service.

    Its folder is /var/lib/fedge-gateway. Every option is remembered.
    """
    from fedge import installing, systemd

    print_lines(installing.install_gateway(systemd.Unit("gateway", root), token=join, **options))


@_like(coordinator, *(each.name or "" for each in coordinator.params if each.name not in OF_COORDINATOR))
@USER
@ROOT
def install_coordinator(root: Path, **options: Any) -> None:
    """Run a fleet's coordinator as a service.

    Its folder is /var/lib/fedge-coordinator. Give it jobs with `fedge submit`.
    """
    from fedge import installing, systemd

    print_lines(installing.install_coordinator(systemd.Unit("coordinator", root), **options))


@app.command()
@argument("service", type=click.Choice(["agent", "gateway", "coordinator"]))
@ROOT
def uninstall(service: str, root: Path) -> None:
    """Stop and remove a service.

    Its folder, which holds its keys, and its user are kept.
    """
    from fedge.systemd import Unit

    (unit := Unit(service, root)).uninstall()
    print(f"{unit.name} is removed; its keys and data are still in {unit.folder}")
