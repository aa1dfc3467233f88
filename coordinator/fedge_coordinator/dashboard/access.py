"""Where the dashboard listens, and who may look."""

import hmac
import os
import secrets
from ipaddress import ip_address
from pathlib import Path

from fedge_core.address import host_and_port
from fedge_core.disk import make_folder, write_atomically
from fedge_core.errors import FedgeError

PORT = 8420
PLACE, PLACE_VARIABLE = f"127.0.0.1:{PORT}", "FEDGE_DASHBOARD"
TOKEN_FILE, TOKEN_VARIABLE = "dashboard.token", "FEDGE_DASHBOARD_TOKEN"
SHORTEST_TOKEN = 20


def parse_place(text: str) -> tuple[str, int]:
    """A port alone is on loopback. Port 0 asks for any free one."""
    text = text.strip()
    try:
        return host_and_port(f"127.0.0.1:{port}" if (port := text.removeprefix(":")).isdigit() else text, PORT, 0)
    except ValueError as error:
        raise FedgeError(f"the dashboard's address is [HOST:]PORT, such as {PLACE}: {error}") from None


def is_loopback(host: str) -> bool:
    """By its name alone, since an outsider can have a name of theirs resolve to loopback."""
    try:
        return ip_address(host.removeprefix("[").removesuffix("]")).is_loopback
    except ValueError:
        return host == "localhost"


def token_for(folder: Path, exposed: bool) -> tuple[str, str]:
    """The token, and where it is kept. Both are empty if none is needed."""
    if token := os.environ.get(TOKEN_VARIABLE):
        return _checked(token, TOKEN_VARIABLE), TOKEN_VARIABLE
    if not exposed:
        return "", ""
    make_folder(folder)
    if not (path := folder / TOKEN_FILE).exists():
        write_atomically(path, secrets.token_urlsafe(32).encode() + b"\n")
    path.chmod(0o600)
    return _checked(path.read_text("utf-8-sig", "replace"), str(path)), str(path)


def _checked(token: str, place: str) -> str:
    if len(token := token.strip()) < SHORTEST_TOKEN or not (token.isascii() and token.isprintable()):
        raise FedgeError(
            f"the dashboard's token in {place} must be a line of {SHORTEST_TOKEN} or more ASCII characters"
        )
    return token


def is_token(given: str, token: str) -> bool:
    return hmac.compare_digest(given.strip().encode(errors="replace"), token.encode())
