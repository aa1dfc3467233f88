import subprocess
import sys
import traceback

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedge_core.address import Address, parse_listen
from fedge_core.errors import BrokerError

FULL = "wss://ann%40plant:s3cr%2Ft@Broker.example:8443/in?prefix=site/7&ca=/ca.pem&cert=/me.pem&key=/me.key"


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("pi.local", Address("pi.local", 1883)),
        ("10.0.0.7:1884", Address("10.0.0.7", 1884)),
        ("::1", Address("::1", 1883)),
        ("mqtt://[fe80::1]:5/", Address("fe80::1", 5)),
        ("MQTTS://host", Address("host", 8883, "mqtts")),
        ("ws://host", Address("host", 80, "ws", "/mqtt")),
        ("wss://host/", Address("host", 443, "wss", "/")),
        ("ann@host?prefix=a/b/", Address("host", 1883, user="ann", prefix="a/b")),
        ("mqtt://ann:p@ss:#@host", Address("host", 1883, user="ann", password="p@ss:#")),
        (
            FULL,
            Address(
                "broker.example", 8443, "wss", "/in", "site/7", "ann@plant", "s3cr/t", "/ca.pem", "/me.pem", "/me.key"
            ),
        ),
    ],
)
def test_each_form_is_read_and_written_back(url, expected):
    assert Address.parse(url) == expected
    assert Address.parse(expected.url()) == expected


def test_files_are_made_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", "/home/ann")
    address = Address.parse("mqtts://host?ca=a+b.pem&cert=~/me.pem")
    assert (address.ca, address.cert) == (str(tmp_path / "a+b.pem"), "/home/ann/me.pem")


def test_what_is_shared_has_no_login_and_no_files():
    assert Address.parse(FULL).shareable().url() == "wss://broker.example:8443/in?prefix=site/7"


def test_printing_hides_the_password():
    address = Address.parse(FULL)
    assert str(address) == "wss://ann%40plant@broker.example:8443/in?prefix=site/7"
    assert "s3cr" not in repr(address)


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("", "host is missing"),
        ("1883", "host is missing"),
        ("a..b", "not a name"),
        ("[nope]:1", "not an IPv6 address"),
        ("mqt://host", 'did you mean "mqtt"'),
        ("host:0", "from 1 to 65535"),
        ("host:65536", "from 1 to 65535"),
        ("host?prefx=a", 'did you mean "prefix"'),
        ("host?prefix=a&prefix=b", "given twice"),
        ("host?prefix=", "no value"),
        ("host?prefix=/", "cannot be empty"),
        ("host?prefix=a/#", "wildcards"),
        ("host?prefix=a/+/b", "wildcards"),
        ("host?prefix=$SYS", r"start with \$"),
        ("host?prefix=a%00", "NUL"),
        ("host?prefix=%ff", "not UTF-8"),
        ("host/site", r"\?prefix="),
        ("ws://host?ca=ca.pem", "did you mean wss://"),
        ("mqtts://host?key=me.key", "needs cert="),
        ("mqtts://host?ca=~no-such-user/ca.pem", "home folder"),
        (":word@host", "needs a user name"),
    ],
)
def test_a_wrong_url_is_explained(url, message):
    with pytest.raises(BrokerError, match=message):
        Address.parse(url)


@pytest.mark.parametrize(
    "url",
    [
        "mqtt://ann:hunter2",
        "mqtt://ann:hunter2@",
        "mqtt://ann:1/hunter2@host",
        "mqtt://ann:1?hunter2=x@host",
        "mqtt:/ann:hunter2@host",
        "ann:hunter2://x@host",
        "http://ann:hunter2@host",
        "mqtt://ann:hunter2%ff@host",
        "mqtt://[ann:hunter2]",
        "mqtt://host?password=hunter2",
        "mqtt://host?hunter2",
    ],
)
def test_a_malformed_url_does_not_leak_its_password(url):
    with pytest.raises(BrokerError) as caught:
        Address.parse(url)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


PIECES = ["mqtts://", "ws://", "host", "[::1]", "?prefix=", "?ca=", "&cert=", "%40", "%25", "\udcff", *"@:/?&=%#1é ."]


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from(PIECES), max_size=4), st.lists(st.sampled_from(PIECES), max_size=4))
def test_any_text_is_refused_or_survives_a_round_trip(before, after):
    try:
        address = Address.parse("".join([*before, "host", *after]))
    except BrokerError:
        return
    assert Address.parse(address.url()) == address


@pytest.mark.parametrize(
    ("text", "expected"), [("0.0.0.0:1884", ("0.0.0.0", 1884)), ("[::1]:0", ("::1", 0)), ("pi", ("pi", 1883))]
)
def test_listen_gives_host_and_port(text, expected):
    assert parse_listen(text) == expected


@pytest.mark.parametrize("text", ["1883", ":1883", "host:", "host:70000", "mqtt://host:1883"])
def test_a_wrong_listen_shows_the_form(text):
    with pytest.raises(BrokerError, match="--listen takes HOST:PORT"):
        parse_listen(text)


def test_importing_addresses_loads_no_network_library():
    code = "import sys, fedge_core.address; print(sorted({'ssl', 'paho'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
