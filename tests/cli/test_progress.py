import io
import sys

import pytest

import staged
from fedge.progress import watching
from fedge_coordinator.store import Store


@pytest.mark.parametrize(
    ("terminal", "kind", "live"), [(True, "xterm", True), (True, "dumb", False), (False, "xterm", False)]
)
def test_rounds_move_a_bar_where_one_can_be_drawn_and_are_plain_lines_elsewhere(
    tmp_path, monkeypatch, caplog, terminal, kind, live
):
    staged.rounds(staged.fleet(tmp_path, {"pump": staged.member()}), 2)
    with Store(tmp_path) as store:
        state, entries = store.run().state, store.history(1)
    state.detail, screen = "waiting for [red]pump", io.StringIO()
    screen.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setenv("TERM", kind)
    monkeypatch.setenv("COLUMNS", "100")
    with caplog.at_level("INFO"), watching() as watcher:
        watcher(state, entries)
    assert ("2/4" in screen.getvalue(), "waiting for [red]pump" in screen.getvalue()) == (live, live)
    fields = [record.fields for record in caplog.records if record.message.startswith("round")]
    assert [(each["event"], each["round"], each["bytes_up"]) for each in fields] == (
        [] if live else [("train", 1, 100), ("train", 2, 200)]
    )
