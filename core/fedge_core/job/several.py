"""The job's `[clusters]`, `[models.NAME]` and `[teaching]` tables. docs/several-models.md explains each key."""

import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Annotated, Any

from msgspec import Meta, field
from msgspec.structs import replace

from fedge_core.errors import BadSetting
from fedge_core.job.model import Model
from fedge_core.job.section import Count, Section, Text

MAIN = "main"  # the name of `[model]`, beside those of `[models]`
MOST = 16  # models in a run
NAME = re.compile(r"[A-Za-z0-9][\w-]{0,31}", re.ASCII)  # it ends up in a file's


class Clusters(Section, frozen=True, kw_only=True):
    count: Annotated[int, Meta(ge=1, le=MOST)] = 1
    every: Count | None = None  # rounds between choices; or else at 2, 4, 8 and so on, until they have settled

    def __post_init__(self) -> None:
        if self.every and self.count == 1:
            raise BadSetting("clusters.every goes with a clusters.count of 2 or more")

    @property
    def names(self) -> list[str]:
        return [str(number + 1) for number in range(self.count)]


class Teaching(Section, frozen=True, kw_only=True):
    share: Annotated[float, Meta(ge=0, le=1)] | None = None  # the weight of a lesson; the devices' mean has 1


class Architecture(Section, frozen=True, kw_only=True):
    """A model for some of the devices."""

    devices: Annotated[tuple[Text, ...], Meta(min_length=1)]  # names of devices or domains, with wildcards
    name: Text | None = None
    args: dict[str, Any] = field(default_factory=dict)
    narrower: tuple[dict[str, Any], ...] = ()
    weights: Text | None = None

    def over(self, main: Model) -> Model:
        """With no name of its own it is the main model, with changes to its arguments."""
        args = self.args if self.name else main.args | self.args
        return replace(main, name=self.name or main.name, args=args, narrower=self.narrower, weights=self.weights)


def check(models: Mapping[str, Architecture], clusters: Clusters, main: Model) -> None:
    if models and clusters.count > 1:
        raise BadSetting("clusters.count cannot go with [models]: a board could not score another's architecture")
    if len(models) >= MOST:
        raise BadSetting(f"a job can have at most {MOST} models")
    names, owners = {MAIN}, dict[str, str]()
    for name, entry in models.items():
        if not NAME.fullmatch(name):
            raise BadSetting(f'models: "{name}" must be up to 32 letters, digits, dashes and underscores')
        if name.casefold() in names:
            raise BadSetting(f'models: the name "{name}" is taken; [model] is called "{MAIN}", and case does not count')
        names.add(name.casefold())
        for pattern in entry.devices:
            if owners.setdefault(pattern, name) != name:
                raise BadSetting(f'"{pattern}" is among the devices of both models.{owners[pattern]} and models.{name}')
        try:
            entry.over(main)
        except BadSetting as error:
            raise BadSetting(str(error).replace("model.", f"models.{name}.")) from None


def named_for(patterns: Mapping[str, tuple[str, ...]], device: str, domain: str) -> str | None:
    """Of these models, the one that names a device most exactly: by its name, by its domain, by the longest pattern."""
    matches = (
        (pattern == device, pattern == domain, len(pattern), name)
        for name, own in patterns.items()
        for pattern in own
        if pattern in (device, domain) or fnmatchcase(device, pattern) or fnmatchcase(domain, pattern)
    )
    return best[-1] if (best := max(matches, default=None)) else None
