"""Which hosts are contacted. The commands run in a network namespace that has only loopback, under strace.

python test_hosts.py FOLDER WAVES GRAPHS MOSQUITTO, which is what runs in there
"""

import ctypes
import os
import re
import shutil
import socket
import struct
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from importlib.util import find_spec
from pathlib import Path

import pytest

from brokers import HOST
from faults.harness import RealFleet

CALLS = "connect,sendto,sendmsg,sendmmsg"


def contacted(trace):
    ports = re.findall(r'sin6?_port=htons\((\d+)\)[^"]*"([^"]+)"', trace)
    return {f"{host}:{port}" for port, host in ports}


def test_nothing_but_the_broker_is_contacted_and_the_hub_only_for_a_backbone(tmp_path, waves, mosquitto_program):
    if not shutil.which("strace") or subprocess.run(["unshare", "-rn", "true"], check=False).returncode:
        pytest.skip("needs strace, and the right to make a network namespace")
    trace, tests = tmp_path / "trace", Path(__file__).parents[1]
    command = ["strace", "-f", "--seccomp-bpf", "-qq", "-s0", "-o", trace, "-e", f"trace={CALLS}", sys.executable]
    command += [__file__, tmp_path, waves, mosquitto_program]
    quiet = re.compile(r"(?i).*_proxy|HF_.*|ORT_.*|DO_NOT_TRACK|CI")  # the libraries must behave as they do for users
    environment = {name: value for name, value in os.environ.items() if not quiet.fullmatch(name)}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(tests), os.environ.get("PYTHONPATH")]))
    inside = ["unshare", "-rn", "sh", "-c", 'PATH=$PATH:/usr/sbin; ip link set lo up && exec "$@"', "sh", *command]
    done = subprocess.run(inside, env=environment, capture_output=True, text=True, timeout=900, check=False)
    assert done.returncode == 0, done.stderr
    broker, control, hub = done.stdout.split()

    before, _, after = trace.read_text().partition(f"htons({control.partition(':')[2]})")
    assert after, "a connection from native code goes unseen"
    assert contacted(before) == {broker}
    assert contacted(after) == ({hub} if find_spec("transformers") else set())


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_error(404)

    do_GET = do_HEAD


def connect_natively():
    with socket.create_server((HOST, 0)) as listener, socket.socket() as client:
        port = listener.getsockname()[1]
        address = struct.pack("H", socket.AF_INET) + struct.pack("!H4s8x", port, socket.inet_aton(HOST))
        assert ctypes.CDLL(None).connect(client.fileno(), address, len(address)) == 0
    return port


def use_everything(folder, waves, program):
    with RealFleet(folder, program=program, waves=waves) as real:

        def succeeds(process):
            assert process.wait() == 0, process.output()

        real.agents()
        succeeds(real.coordinator())
        real.undisturbed()
        succeeds(real.fork("export", "--dir=fleet", "-o", "model.onnx"))
        real.ok("predict", "model.onnx", waves / "unseen")
        control = connect_natively()

        with HTTPServer((HOST, 0), Hub) as hub:
            threading.Thread(target=hub.serve_forever, daemon=True).start()
            (folder / "backbone.toml").write_text(
                '[data]\nkind = "images"\nshape = [3, 24, 24]\nclasses = ["a", "b"]\n[model]\nbackbone = "no/such"\n'
            )
            environment = {"HF_ENDPOINT": f"http://{HOST}:{hub.server_port}", "HF_HOME": str(folder / "hub")}
            assert real.fork("submit", "backbone.toml", "--dir=fleet", environment=environment).wait() == 1
        print(*(f"{HOST}:{port}" for port in (real.broker.port, control, hub.server_port)))


if __name__ == "__main__":
    use_everything(*map(Path, sys.argv[1:]))
