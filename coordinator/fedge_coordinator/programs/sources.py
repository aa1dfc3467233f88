"""The file of a user's model, and those that it imports, among a run's blobs."""

from collections.abc import Mapping
from pathlib import Path

from fedge_core.job import Job
from fedge_learning.source import Source

SOURCE, IMPORT = "source", "import/"  # the second is followed by a path from the file's folder


def as_blobs(source: Source) -> dict[str, bytes]:
    return {SOURCE: source.text} | {IMPORT + name: text for name, text in source.imports.items()}


def imports_in(blobs: Mapping[str, bytes]) -> dict[str, bytes]:
    return {name.removeprefix(IMPORT): text for name, text in blobs.items() if name.startswith(IMPORT)}


def stored_source(job: Job, blobs: Mapping[str, bytes]) -> Source | None:
    """None for a built-in model."""
    return Source(Path(job.model.file), blobs[SOURCE], imports_in(blobs)) if job.model.file else None
