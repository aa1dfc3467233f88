"""What the tests of the link share."""

from fedge_core.link import Received


def tls(pem, name="server"):
    return f"cafile {pem}/ca\ncertfile {pem}/{name}\nkeyfile {pem}/{name}.key\n"


def assert_echoes(client, payloads=(b"hello",)):
    for payload in payloads:
        client.publish("f/a", payload)
    for payload in payloads:
        assert client.next() == Received("f/a", payload)
