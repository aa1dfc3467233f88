import json
import subprocess
import sys

import pytest

SCRIPT = """
import logging, os, subprocess, sys
from fedge import logs, stderr
stderr.screen()
logs.choose("json")
logging.getLogger("fedge_agent.x").info('two\\nlines "of" %s', "\\x1b[31m\\udcff", extra={"fields": {"round": 3}})
logging.getLogger("library").warning("mqtt://user:secret@host")
os.write(2, b"from C, 100%s \\xff\\n")
helper = "import logging, fedge_core.logs as logs; logs.log_as('sensor'); logging.error('unplugged')"
subprocess.run([sys.executable, "-c", helper])
raise KeyError("the last word")
"""


def test_every_line_of_a_json_log_is_json_whoever_wrote_it():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, timeout=300)
    lines = [json.loads(line) for line in done.stderr.splitlines()]
    assert [(line["level"], line["logger"], line["message"]) for line in (*lines[:4], lines[-1])] == [
        ("info", "fedge_agent.x", 'two\nlines "of" \x1b[31m\udcff'),
        ("warning", "library", "mqtt://user:***@host"),
        ("warning", "stderr", "from C, 100%s \ufffd"),
        ("error", "root", "unplugged"),
        ("warning", "stderr", "KeyError: 'the last word'"),
    ]
    assert (lines[0]["round"], lines[0]["time"][-6:]) == (3, "+00:00")


@pytest.mark.parametrize("command", [["agent"], ["gateway"], ["coordinator", "absent.toml"]])
def test_a_services_last_error_is_json_too(fedge, command):
    done = fedge.run(*command, "--dir", "folder", "--log-format", "json")
    assert (done.returncode, json.loads(done.stderr)["level"]) == (1, "error")
