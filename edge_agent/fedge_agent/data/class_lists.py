"""The files that give the names of YOLO's class numbers: classes.txt and its like, or a data.yaml."""

from collections.abc import Iterable
from functools import cached_property
from pathlib import PurePosixPath
from typing import NamedTuple

from fedge_agent.data.box_files import Faulty, text_of
from fedge_agent.data.sources import Source
from fedge_core.names import fold

PLAIN = "classes.txt", "labels.txt", "_classes.txt", "predefined_classes.txt"
YAML = ".yaml", ".yml"


class ClassList(NamedTuple):
    source: Source
    names: dict[int, str]
    poses: bool = False  # key points follow each box


def is_class_list(source: Source) -> bool:
    name = source.path.name.lower()
    return name in PLAIN or name.endswith((".names", ".labels", *YAML))


class ClassLists:
    def __init__(self, sources: Iterable[Source]) -> None:
        self.sources = [*filter(is_class_list, sources)]
        self._by_folder: dict[PurePosixPath, ClassList | None] = {}

    def of(self, file: Source) -> ClassList | None:
        """The list in the nearest folder above a label file, or else any, provided that those agree."""
        if (folder := PurePosixPath(file.name).parent) not in self._by_folder:
            above = (folder, *folder.parents)
            near = ([each for each in self._read if PurePosixPath(each.source.name).parent == at] for at in above)
            self._by_folder[folder] = _agreed(next(filter(None, near), self._read))
        return self._by_folder[folder]

    def used(self) -> list[ClassList]:
        """By the label files that have been asked about."""
        return [*filter(None, self._by_folder.values())]

    @cached_property
    def _read(self) -> list[ClassList]:
        lists = [found for found in map(_class_list, self.sources) if found.names]
        # With no list at all a number is a place in the job's classes, which may well be another class.
        for source in self.sources if not lists else ():
            if not text_of(source).strip():
                raise source.error("is empty; list the classes in it, in the order of their numbers, or delete it")
        return lists


def _agreed(lists: list[ClassList]) -> ClassList | None:
    """A labelling tool adds to its list, so one may be the start of another."""
    longest = max(lists, key=lambda each: (len(each.names), each.poses), default=None)
    for other in lists:
        if longest and any(fold(name) != fold(longest.names.get(at, "")) for at, name in other.names.items()):
            raise other.source.error(f"numbers the classes otherwise than {longest.source.name}; keep the right one")
    return longest


def _class_list(source: Source) -> ClassList:
    try:
        text = text_of(source)
    except Faulty as fault:
        raise source.error(fault.reason) from None
    if not source.name.lower().endswith(YAML):
        return ClassList(source, dict(enumerate(filter(None, map(str.strip, text.splitlines())))))
    import yaml

    try:
        settings = yaml.load(text, yaml.BaseLoader)  # which makes only text, so a class may be called "no"
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        raise source.error("is not valid YAML", line=mark.line + 1 if mark else None) from None
    if not isinstance(settings, dict) or "names" not in settings:
        return ClassList(source, {})
    names = settings["names"]
    pairs = {str(at): name for at, name in enumerate(names)} if isinstance(names, list) else names
    if not isinstance(pairs, dict) or not all(
        at.isdecimal() and len(at) < 9 and isinstance(name, str) for at, name in pairs.items()
    ):
        raise source.error("its names must be a list of the classes, or their numbers with their names")
    return ClassList(source, {int(at): name for at, name in pairs.items()}, "kpt_shape" in settings)
