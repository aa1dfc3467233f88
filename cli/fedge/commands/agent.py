"""The command that makes a board a device."""

from contextlib import suppress
from typing import Any

import click
from click import option

from fedge.board import run_agent
from fedge.commands import BROKER, LOG_FORMAT, PATH, app, joining
from fedge.commands.predict import UNKNOWN_HELP
from fedge_agent.settings import SAFE_TEMPERATURE


@app.command()
@option("--dir", type=PATH, required=True, metavar="STATE", help="The folder that holds this device's key and state.")
@joining
@option("--data", metavar="PATH|URL", help="This device's samples: a file, a folder, or a sensor's or camera's URL.")
@BROKER
@option("--engine", type=click.Choice(["onnx", "torch"]), help="What runs the training [default: onnx].")
@option("--model", metavar="FILE|off", help="For --engine torch: this board's copy of the model file.")
@option("--method", metavar="FILE|off", help="For --engine torch: this board's copy of the method's file.")
@option("--device", metavar="cpu|cuda", help="Where to train. It never falls back to the CPU [default: cpu].")
@option("--threads", metavar="N", help="Threads to train with [default: 1].")
@option("--memory", "memory_mib", metavar="MIB|auto", help="Cap for training [default: 75% of the board's].")
@option("--nice", metavar="0..19", help="How far training gives way to the board's own jobs [default: 10].")
@option("--hours", metavar="SPANS|off", help="Work only in these spans of local time, such as 22:00-06:00,12-13.")
@option("--max-temperature", metavar="CELSIUS|off", help=f"Pause when this hot [default: {SAFE_TEMPERATURE}].")
@option("--min-battery", metavar="PERCENT|off", help="Rest when a draining battery is below this [default: 20].")
@option("--daily-bytes", metavar="SIZE|off", help="Traffic a day, both ways together, such as 50MB.")
@option("--remember", metavar="SIZE|off", help="Keep some samples to replay, even after their data is deleted.")
@option(
    "--share-samples",
    metavar="on|off",
    help="Let data of single samples reach the coordinator and the other devices, as feddg needs [default: off].",
)
@option("--require-secure-aggregation", metavar="on|off", help="Refuse every task that is not masked [default: off].")
@option("--epsilon", metavar="E|off", help="Clip and noise whatever leaves, within this budget for the board's life.")
@option("--delta", metavar="D", help="With --epsilon: its delta [default: 1e-6].")
@option("--clip", metavar="NORM", help="With --epsilon: the length to which an update is cut [default: 1].")
@option("--updates", metavar="N", help="With --epsilon: how many updates the budget buys [default: 20].")
@option("--answer-after", metavar="SECONDS", help="With --epsilon: the time that every round takes [default: 30].")
@option(
    "--predictions",
    metavar="stdout|URL|off",
    help="Where a release's answers go, such as mqtt://HOST/TOPIC [default: stdout].",
)
@option("--unknown", metavar="mark|answer", help=UNKNOWN_HELP)
@LOG_FORMAT
def agent(**options: Any) -> None:
    """Run a device's agent.

    Every option but --log-format is remembered, so later starts need only --dir.
    """
    with suppress(KeyboardInterrupt):
        run_agent(**options)
