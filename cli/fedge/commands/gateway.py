"""The command that makes a site's box a gateway."""

from contextlib import suppress
from typing import Any

from click import option

from fedge.commands import LOG_FORMAT, PATH, app, joining
from fedge.site import run_gateway


@app.command()
@option("--dir", type=PATH, required=True, metavar="DIR", help="The gateway's folder: its keys and its devices.")
@joining
@option("--listen", metavar="HOST:PORT", help="Where the site's embedded broker listens [default: 127.0.0.1:1883].")
@option("--broker", metavar="URL", help="The site's MQTT broker, in place of an embedded one.")
@option("--upstream", metavar="URL", help="The coordinator's broker, if not the one in the token.")
@LOG_FORMAT
def gateway(**options: Any) -> None:
    """Add up a site's devices, and join the fleet as one.

    Enrol its devices with `fedge enroll NAME --dir DIR`. It decrypts their updates. Every option but --log-format
    is remembered, so later starts need only --dir.
    """
    with suppress(KeyboardInterrupt):
        run_gateway(**options)
