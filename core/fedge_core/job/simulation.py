"""The job's `[simulation]` table, which a real fleet ignores. docs/simulation.md explains each key."""

from typing import Annotated, Literal

from msgspec import Meta, field

from fedge_core.errors import BadSetting
from fedge_core.job.section import Fraction, Positive, Section, Text

Share = Annotated[float, Meta(gt=0, le=1)]
Mix = Text | Annotated[dict[Text, Positive], Meta(min_length=1)]  # one name, or several with their proportions
Rate = Annotated[float, Meta(ge=0.1, le=1e9)]  # kbit/s

MAX_DEALT = 10**8  # samples, over all devices
# The keys that go only with some partitions.
PARTITION_KEYS = {"alpha": ("dirichlet", "quantity"), "shards": ("shards",)}


class Link(Section, frozen=True, kw_only=True):
    down_kbit: Rate
    up_kbit: Rate
    latency_ms: Annotated[float, Meta(ge=0, le=60_000)] = 10.0  # one way, between device and coordinator


class Traits(Section, frozen=True, kw_only=True):
    """What devices are like. None leaves a trait as it is."""

    board: Mix | None = None
    slowdown: Annotated[float, Meta(ge=0.001, le=10_000)] | None = None
    link: Mix | None = None
    dropout: Annotated[float, Meta(ge=0, le=1)] | None = None
    dropout_seconds: Positive | None = None
    outages: Fraction | None = None
    outage_seconds: Annotated[float, Meta(ge=1, le=86400)] | None = None
    hours: Annotated[float, Meta(ge=0.1, le=24)] | None = None


class Group(Traits, frozen=True, kw_only=True):
    names: tuple[Text, ...] = ()
    share: Share | None = None

    def __post_init__(self) -> None:
        if bool(self.names) == bool(self.share):
            raise BadSetting("each of simulation.groups needs either names or a share")


class Simulation(Traits, frozen=True, kw_only=True):
    domains: dict[Text, tuple[Text, ...]] = field(default_factory=dict)
    links: dict[Text, Link] = field(default_factory=dict)
    groups: tuple[Group, ...] = ()
    partition: Literal["iid", "dirichlet", "shards", "quantity", "domain"] | None = None
    devices: Annotated[int, Meta(ge=1, le=10**6)] | None = None
    samples: Annotated[int, Meta(ge=10, le=MAX_DEALT)] | None = None
    alpha: Annotated[float, Meta(ge=0.001, le=1e6)] | None = None
    shards: Annotated[int, Meta(ge=1, le=1000)] | None = None
    remember: Annotated[int, Meta(ge=0, le=2**30)] = 4_000_000  # bytes, as the agent's --remember
    labels: Share = 1.0

    def __post_init__(self) -> None:
        if (total := sum(group.share or 0 for group in self.groups)) > 1.001:
            raise BadSetting(f"the shares of simulation.groups add up to {total:g}, which is more than 1")
        for key in "devices", "samples":
            if getattr(self, key) and not self.partition:
                raise BadSetting(f'simulation.{key} goes with simulation.partition, such as "iid"')
        for key, partitions in PARTITION_KEYS.items():
            if getattr(self, key) and self.partition not in partitions:
                raise BadSetting(f'simulation.{key} goes with simulation.partition = "{partitions[0]}"')
        if self.partition not in (None, "domain") and not self.devices:
            raise BadSetting("simulation.partition needs simulation.devices, the number of devices to deal to")
        if (self.devices or 1) * (self.samples or 0) > MAX_DEALT:
            raise BadSetting(f"simulation.devices times simulation.samples cannot be more than {MAX_DEALT:,}")
