"""Where a broker is and how to get in, as one URL. docs/brokers.md lists the forms.

A URL can hold a password, and in a malformed one the password could be anywhere, so errors never quote the URL.
"""

import re
from base64 import b64decode, urlsafe_b64encode
from contextlib import suppress
from dataclasses import dataclass, field, replace
from ipaddress import IPv6Address
from pathlib import Path
from urllib.parse import quote, unquote

from fedge_core.errors import BrokerError, nearest

PORTS = {"mqtt": 1883, "mqtts": 8883, "ws": 80, "wss": 443}
PREFIX = "fedge"
WEBSOCKET_PATH = "/mqtt"
TLS_FILES = ("ca", "cert", "key")
PASSWORD_VARIABLE = "FEDGE_BROKER_PASSWORD"

_URL = re.compile(
    r"((?P<scheme>[\w+.-]+)://)?((?P<login>[^/?]*)@)?(?P<place>[^/?@]*)(?P<path>/[^?@]*)?(\?(?P<query>[^@]*))?"
)
_PLACE = re.compile(r"(\[(?P<ipv6>[^\]]*)\]|(?P<name>([\w-]{1,63}\.)*[\w-]{1,63}\.?))(:(?P<port>.*))?", re.ASCII)


@dataclass(frozen=True)
class Address:
    host: str
    port: int
    scheme: str = "mqtt"
    path: str = WEBSOCKET_PATH
    prefix: str = PREFIX
    user: str | None = None
    password: str | None = field(default=None, repr=False)
    ca: str | None = None
    cert: str | None = None
    key: str | None = None
    trust: bytes | None = field(default=None, repr=False)  # as `ca`, but the certificates themselves, in DER

    @classmethod
    def parse(cls, url: str) -> "Address":
        try:
            return _parse(url.strip())
        except UnicodeError:
            raise BrokerError("broker URL: it is not UTF-8 text; write a % that stands for itself as %25") from None
        except ValueError as error:
            raise BrokerError(f"broker URL: {error}") from None

    @property
    def tls(self) -> bool:
        return self.scheme in ("mqtts", "wss")

    @property
    def websocket(self) -> bool:
        return self.scheme in ("ws", "wss")

    def url(self) -> str:
        """The whole address, password included, as `parse` reads it."""
        login = ":".join(quote(part, safe="") for part in (self.user, self.password) if part is not None)
        host = f"[{self.host}]" if ":" in self.host else self.host
        options = {name: getattr(self, name) for name in TLS_FILES}
        options["prefix"] = None if self.prefix == PREFIX else self.prefix
        pairs = [f"{name}={quote(value)}" for name, value in options.items() if value]
        if self.trust:
            pairs.append("trust=" + urlsafe_b64encode(self.trust).decode().rstrip("="))
        query = "&".join(pairs)
        path = self.path if self.websocket else ""
        return f"{self.scheme}://{login and login + '@'}{host}:{self.port}{path}{query and '?' + query}"

    def shareable(self) -> "Address":
        """Without a login, files or certificates."""
        return replace(self, user=None, password=None, ca=None, cert=None, key=None, trust=None)

    def moved_to(self, url: str) -> "Address":
        """A CA and a login that came in a token hold for the broker's new address too, unless that has its own."""
        new = Address.parse(url)
        if not (self.trust and new.tls) or new.ca or new.trust:
            return new
        new = replace(new, trust=self.trust)
        return new if new.user else replace(new, user=self.user, password=self.password)

    def __str__(self) -> str:
        return replace(self.shareable(), user=self.user).url()


def require_one_broker(broker: str | None, listen: str | None) -> None:
    if broker and listen:
        raise BrokerError("--listen is for the embedded broker, so it cannot go with --broker")


def parse_listen(text: str) -> tuple[str, int]:
    """The host and port of `--listen HOST:PORT`. Port 0 asks for any free one."""
    try:
        return host_and_port(text.strip(), PORTS["mqtt"], lowest=0)
    except ValueError as error:
        raise BrokerError(f"--listen takes HOST:PORT, such as 127.0.0.1:1883: {error}") from None


def parse_host(text: str) -> str:
    with suppress(ValueError):
        host, port = host_and_port(text.strip(), 0, lowest=0)
        if not port and host not in ("0.0.0.0", "::"):
            return host.rstrip(".")
    raise BrokerError("--host takes a name or an IP address by which boards reach the broker, with no scheme or port")


def _trust(text: str) -> bytes:
    with suppress(ValueError):
        if (der := b64decode(text + "=" * (-len(text) % 4), b"-_", validate=True)).startswith(b"\x30"):
            return der
    raise ValueError("trust= takes certificates in DER and URL-safe Base64; for a file, write ?ca=FILE")


def _parse(url: str) -> Address:
    parts = _URL.fullmatch(url)
    if not parts:
        raise ValueError("an @ is out of place; in a password or an option write / as %2F, ? as %3F and @ as %40")
    scheme = (parts["scheme"] or "mqtt").lower()
    if scheme not in PORTS:
        raise ValueError(f'unknown scheme "{scheme}"; {nearest(scheme, PORTS)}')
    host, port = host_and_port(parts["place"], PORTS[scheme], lowest=1)
    user, _, password = map(_decode, (parts["login"] or "").partition(":"))
    if password and not user:
        raise ValueError("a password needs a user name, as in mqtt://USER:PASSWORD@HOST")
    options = _options(parts["query"] or "")
    files = {name: options[name] for name in options.keys() - {"trust"}}
    trust = _trust(options["trust"]) if "trust" in options else None
    address = Address(host, port, scheme, user=user or None, password=password or None, trust=trust, **files)

    if address.websocket:
        address = replace(address, path=quote(parts["path"] or WEBSOCKET_PATH, safe="/%:=,;+"))
    elif parts["path"] not in (None, "/"):
        raise ValueError("only ws:// and wss:// take a path; a topic prefix is written ?prefix=PREFIX")
    for name in (*TLS_FILES, "trust"):
        if name in options and not address.tls:
            raise ValueError(f"{name}= is for TLS, which {scheme}:// does not use; did you mean {scheme}s://?")
    if address.key and not address.cert:
        raise ValueError("key= needs cert=, the certificate that the key belongs to")
    return address


def host_and_port(text: str, default: int, lowest: int) -> tuple[str, int]:
    with suppress(ValueError):
        return str(IPv6Address(text)), default
    place = _PLACE.fullmatch(text)
    if not place or text.isdigit():
        raise ValueError("the host is missing, or is not a name or an IP address")
    try:
        host = place["name"] or str(IPv6Address(place["ipv6"]))
    except ValueError:
        raise ValueError("what stands in brackets is not an IPv6 address") from None
    port = str(default) if place["port"] is None else place["port"]
    if not re.fullmatch("[0-9]{1,5}", port) or not lowest <= int(port) <= 65535:
        raise ValueError(f"the port is not a number from {lowest} to 65535")
    return host.lower() if place["name"] else host, int(port)


def _options(query: str) -> dict[str, str]:
    options: dict[str, str] = {}
    known = ("prefix", *TLS_FILES, "trust")
    for pair in filter(None, query.split("&")):
        name, _, value = pair.partition("=")
        if not value:
            raise ValueError("an option has no value; write ?NAME=VALUE&NAME=VALUE")
        if name not in known:
            raise ValueError(f'unknown option "{name}"; {nearest(name, known)}')
        if name in options:
            raise ValueError(f"{name}= is given twice")
        text = _decode(value)
        options[name] = _file(name, text) if name in TLS_FILES else _prefix(text) if name == "prefix" else text
    return options


def _prefix(text: str) -> str:
    # A leading slash is kept: in MQTT it makes a different topic, and some sites' rules are written with one.
    prefix = text.rstrip("/")
    if not prefix or prefix.startswith("$") or "+" in prefix or "#" in prefix:
        raise ValueError("prefix= cannot be empty, start with $, or hold the wildcards + and #")
    return prefix


def _file(name: str, text: str) -> str:
    try:
        return str(Path(text).expanduser().absolute())
    except RuntimeError:
        raise ValueError(f"{name}= starts with a ~ that is nobody's home folder") from None


def _decode(text: str) -> str:
    plain = unquote(text, errors="strict")
    if re.search(rb"[\x00-\x1f\x7f]", plain.encode()):
        raise ValueError("it holds NUL or another control character")
    return plain
