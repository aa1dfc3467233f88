import pytest

from sites import TOP


@pytest.fixture(scope="session")
def graphs(tmp_path_factory):
    return tmp_path_factory.mktemp("graphs")


@pytest.fixture
def folder(tmp_path, graphs):
    """For a fleet that shares its compiled graphs with the others."""
    (tmp_path / TOP).mkdir(mode=0o700)
    (tmp_path / TOP / "graphs").symlink_to(graphs)
    return tmp_path / TOP
