"""What a board keeps from run to run: a lasting split, and samples to replay. This file needs no NumPy."""

from pathlib import Path

SIDES, MEMORY = "sides-", "remembered-"  # start the names of its files, of which each kind of sample has its own


def memories(folder: Path) -> list[Path]:
    """The newest first."""
    return sorted(folder.glob(f"{MEMORY}*"), key=lambda path: -path.stat().st_mtime_ns)


def keep_within(folder: Path, room: int | None) -> None:
    """The owner's limit on remembered samples, in bytes, holds from the moment that it is given."""
    room = room or 0
    for path in memories(folder):
        if room and path.stat().st_size > room:
            from fedge_agent.continual.memory import cut_down  # loads NumPy

            cut_down(path, room)
        if path.exists() and (size := path.stat().st_size) <= room:
            room -= size
        else:
            path.unlink(missing_ok=True)
