import json
import signal
from urllib.request import ProxyHandler, build_opener

import psutil

import staged
from processes import eventually


def test_a_coordinator_serves_its_dashboard_and_outlives_it(fedge):
    process = fedge.start("coordinator", "--dir=fleet", "--listen=127.0.0.1:0", "--dashboard=0", "--log-format=json")
    eventually(lambda: "embedded broker" in process.output())
    url = json.loads(process.output().splitlines()[0])["message"].split()[-1]
    with build_opener(ProxyHandler({})).open(url + "metrics", timeout=180) as response:
        assert b"\nfedge_coordinator_up 1.0\n" in response.read()
    [server] = (child for child in psutil.Process(process.pid).children() if "dashboard.server" in str(child.cmdline()))
    server.kill()
    eventually(lambda: fedge.run("health", "--dir=fleet").returncode == 0)
    process.send_signal(signal.SIGTERM)
    assert process.wait(180) == 0


def test_a_report_and_a_history_need_a_fleet_but_no_coordinator(fedge, tmp_path):
    for command in ["dashboard", "--listen=0"], ["report", "-o", "report.html"]:
        assert "there is no fleet in fleet" in fedge.run(*command, "--dir=fleet").stderr
    staged.rounds(staged.fleet(tmp_path / "fleet", {"pump": staged.member()}), 2)
    assert fedge.ok("report", "--dir=fleet", "-o", "report.html").startswith("wrote report.html (")
    assert [line[:12] for line in fedge.ok("history", "--dir=fleet").splitlines()[1:]] == [
        "1,train,10.0",
        "2,train,20.0",
    ]
