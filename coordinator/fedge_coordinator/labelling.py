"""Labels for what sensors recorded between two times: sends them, and says what came of them."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from msgspec import Struct

from fedge_coordinator import asking
from fedge_coordinator.enrolment import device_named
from fedge_coordinator.records import Posted
from fedge_coordinator.spans import MAX_SKEW
from fedge_coordinator.store import Store
from fedge_core.errors import FedgeError, listed, printable
from fedge_core.requests import MAX_SPANS, Coverage, Finding, Label, Span

log = logging.getLogger(__name__)

UNRELIABLE = (
    "its clock was not set for some of that time, and those samples are left as they were; "
    "if it was right all the same, repeat with --trust-clock"
)


class Labelled(Struct, frozen=True):
    device: str
    start: float  # Unix seconds
    stop: float
    label: str
    samples: int | None  # None until the device has replied
    problem: str


def label(store: Store, spans: Sequence[tuple[str, Span]], trust_clock: bool, patience: float) -> list[Labelled]:
    """Where spans overlap, the later one wins."""
    by_device = defaultdict[str, list[Span]](list)
    for name, span in spans:
        by_device[name].append(span)
    for name in by_device:
        if device_named(store, name).revoked:
            raise FedgeError(f"{name} has been revoked")
    classes = {str(name).casefold() for name in store.run().state.job.data.classes} if store.runs() else set()
    if classes and (strange := {span.label for _, span in spans if span.label.casefold() not in {"", *classes}}):
        log.warning("the latest job has no class %s", listed([f'"{name}"' for name in sorted(strange)]))
    requests = [
        (name, Label(tuple(own[at : at + MAX_SPANS]), trust_clock))
        for name, own in by_device.items()
        for at in range(0, len(own), MAX_SPANS)
    ]
    return [*outcomes(asking.replies(store, asking.post(store, requests), patience))] if requests else []


def outcomes(requests: Iterable[Posted]) -> Iterator[Labelled]:
    for request in requests:
        if not isinstance(asks := request.asks, Label):
            continue
        found = dict(enumerate(request.finding.coverage if request.finding else ()))
        for at, span in enumerate(asks.spans):
            coverage = found.get(at, Coverage(0, False))
            samples, problem = None, ""
            if request.finding:
                samples, problem = coverage.samples, _problem(request.finding, coverage, asks.trust_clock)
            yield Labelled(request.device, span.start, span.stop, span.label, samples, problem)


def _problem(finding: Finding, coverage: Coverage, trusted: bool) -> str:
    if finding.problem:
        return printable(finding.problem)
    if abs(finding.skew) > MAX_SKEW:
        way = "ahead of" if finding.skew > 0 else "behind"
        return f"its clock, which the span went by, is {abs(finding.skew):,.0f} s {way} the coordinator's"
    if coverage.unreliable and not trusted:
        return UNRELIABLE
    return "" if coverage.samples else "it holds nothing from that time: none was recorded, or it has been evicted"
