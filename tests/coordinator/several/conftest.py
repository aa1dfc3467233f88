from types import SimpleNamespace

import pytest

from sites import TOP, Sites


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    monkeypatch.setattr("os.fsync", lambda _: None)


@pytest.fixture(scope="module")
def fleet_of(tmp_path_factory):
    """Makes fleets that share their compiled graphs, and whose coordinator waits for its own slow work."""
    graphs, made = tmp_path_factory.mktemp("graphs"), []

    def make(data, tree, kind=Sites):
        made.append(sites := kind(tmp_path_factory.mktemp("fleet"), data, tree))
        (sites.folder / TOP / "graphs").symlink_to(graphs)
        return sites

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fedge_coordinator.aside.Thread", lambda target, daemon: SimpleNamespace(start=target))
        yield make
    for sites in made:
        sites.close()
