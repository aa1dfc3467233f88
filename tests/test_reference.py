"""The manual against the code: all that exists is in it, and all that it names exists."""

import ast
import inspect
import re
import sqlite3
import typing
from contextlib import closing, suppress
from pathlib import Path

import pytest
import tomllib
from msgspec import NODEFAULT, to_builtins
from msgspec.structs import fields

import fedge
from fedge.main import app
from fedge_agent.prediction import Prediction
from fedge_coordinator.status import DeviceStatus
from fedge_core import messages
from fedge_core.tasks import TASKS
from fedge_learning.methods import METHODS

ROOT = Path(__file__).resolve().parents[1]
PAGES = {path: path.read_text() for glob in ("*.md", "docs/*.md", "examples/*/*.md") for path in ROOT.glob(glob)}
MANUAL = "\n".join(PAGES.values())
ROWS = [row.split(" | ") for row in re.findall(r"^\| (.*) \|$", MANUAL, re.MULTILINE)]
FIRST_CELLS = {span for row in ROWS for span in re.findall(r"`([\w.]+)", row[0])}


def page(name):
    return PAGES[ROOT / "docs" / name]


def keys(section, prefix=""):
    """With their defaults."""
    for field in fields(section):
        if hasattr(field.type, "__struct_fields__") and not prefix:
            yield from keys(field.type, f"{field.name}.")
        elif prefix:
            yield prefix + field.name, field.default


def commands(group=app, prefix=""):
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from commands(command, f"{prefix}{name} ")
        else:
            yield prefix + name, command


def test_the_job_keys_are_those_in_the_manual_with_the_defaults_that_it_gives():
    defaults, compared = dict(keys(fedge.Job)), 0
    sections = {key.partition(".")[0] for key in defaults}
    named = {".".join(key.split(".")[:2]) for key in FIRST_CELLS if "." in key and key.partition(".")[0] in sections}
    assert named == defaults.keys()
    for first, default, *_ in (row for row in ROWS if len(row) == 3):
        if defaults.get(key := first.strip("`")) not in (None, NODEFAULT):
            with suppress(tomllib.TOMLDecodeError):  # it is given in words
                assert (key, tomllib.loads(f"v = {default.strip('`')}")["v"]) == (key, to_builtins(defaults[key]))
                compared += 1
    assert compared > 30


def test_every_command_and_option_is_in_the_manual():
    assert set(app.commands) <= FIRST_CELLS
    options = [each for _, command in commands() for each in command.params if each.opts[0].startswith("-")]
    assert not {each.opts[-1] for each in options if not any(re.search(rf"{o}\b(?!-)", MANUAL) for o in each.opts)}


def test_every_command_line_in_the_manual_has_only_real_options():
    known, lines = dict(commands()), re.findall(r"(?:^\s*|[`(]|\$ |sudo )fedge ([a-z][^`#)\n]*)", MANUAL, re.MULTILINE)
    checked = [(name, line) for line in lines for name in known if re.match(rf"{name}\b", line)]
    assert len(checked) > 50
    for name, line in checked:
        real = {option for each in known[name].params for option in (*each.opts, *each.secondary_opts)}
        assert set(re.findall(r"(?<=[ \[])--?[a-z][\w-]*", line.partition(" | ")[0])) <= real | {"--help"}, line


def test_the_python_api_is_in_the_manual_with_its_real_arguments():
    public = [*fedge.__all__, *(f".{name}(" for name in dir(fedge.Fleet) if not name.startswith("_"))]
    assert not [name for name in public if name not in page("python.md")]
    calls = re.findall(
        r"`((?:Fleet(?:\(dir\))?)?\.)?(\w+)(\([^`]*\))`", "".join(re.findall(r"^\| .*? \|", page("python.md"), re.M))
    )
    assert len(calls) > 20
    for owner, name, arguments in calls:
        real = inspect.signature(getattr(fedge.Fleet if owner else fedge, name)).parameters
        call = ast.parse("f" + arguments.replace(", ...", "")).body[0].value
        named = [each.id for each in call.args] + [each.arg for each in call.keywords]
        assert set(named) <= real.keys() or any(each.kind is each.VAR_KEYWORD for each in real.values()), name
        for each in call.keywords:
            assert each.arg not in real or real[each.arg].default == ast.literal_eval(each.value), (name, each.arg)


@pytest.mark.parametrize("record", [fedge.Status, DeviceStatus, Prediction])
def test_every_field_that_users_read_is_in_the_manual(record):
    assert set(record.__struct_fields__) <= FIRST_CELLS


def test_every_method_task_and_metric_is_in_the_manual():
    metrics = [name for kind in TASKS.values() for name in (*kind.metrics, *kind.answers)]
    assert not [name for name in (*METHODS, *TASKS, *metrics) if not re.search(rf'`"?{name}"?`', MANUAL)]


def test_the_protocols_messages_are_those_in_the_manual():
    table = re.search(r"^\| from the device .*?\n\n", page("protocol.md"), re.MULTILINE | re.DOTALL)[0]
    named = {
        name for row in table.splitlines() for cell in row.split("|")[1:4:2] for name in re.findall(r"`(\w+)`", cell)
    }
    assert named | {"Offer"} == {each.__name__ for each in (*typing.get_args(messages.AnyMessage), messages.Join)}


def test_the_stores_tables_and_format_are_those_in_the_manual(tmp_path):
    fedge.Fleet(tmp_path).enroll("pump")
    with closing(sqlite3.connect(tmp_path / "fleet.db")) as db:
        tables = {name for (name,) in db.execute("SELECT name FROM sqlite_master WHERE type = 'table'")}
        [(version,)] = db.execute("PRAGMA user_version")
    table = re.search(r"^\| table .*?\n\n", page("formats.md"), re.MULTILINE | re.DOTALL)[0]
    named = {name for row in table.splitlines()[:-1] for name in re.findall(r"`(\w+)`", row.split("|")[1])}
    assert named == tables - {"sqlite_sequence"}
    assert f"`user_version` is the format, {version}." in page("formats.md")


def test_every_link_leads_somewhere_and_every_page_is_linked_from_the_readme():
    def anchors(text):
        return {
            re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in re.findall(r"^#+ (.*)", text, re.M)
        }

    broken, listed = [], set()
    for path, text in PAGES.items():
        for file, anchor in re.findall(r"\]\((?!\w+://)([^)#\s]*)#?([^)\s]*)\)", text):
            target = (path.parent / file).resolve() if file else path
            if not target.exists() or (anchor and anchor not in anchors(target.read_text())):
                broken.append(f"{path.name}: {file}#{anchor}")
            listed |= {target} if path == ROOT / "README.md" else set()
    assert not broken
    assert {path for path in PAGES if path.parent.name == "docs"} <= listed


def test_every_source_file_that_the_architecture_names_exists():
    files = [str(path) for path in ROOT.glob("*/fedge*/**/*.py")]
    named = re.findall(r"`([\w/]+\.py)`", page("architecture.md"))
    assert named and not [name for name in named if not any(file.endswith(f"/{name}") for file in files)]


def test_the_readmes_job_is_valid():
    [text] = re.findall(r"```toml\n(.*?)```", PAGES[ROOT / "README.md"], re.DOTALL)
    assert fedge.parse_job({"name": "job"} | tomllib.loads(text)).data.sample_shape == (3, 128)
