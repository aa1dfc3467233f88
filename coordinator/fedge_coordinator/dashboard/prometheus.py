"""The latest run and its fleet, for Prometheus. No label names a device or a domain, so the series stay few."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import get_args

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from fedge_coordinator.dashboard.devices import Trouble
from fedge_coordinator.dashboard.view import FleetView, RunView
from fedge_coordinator.records import State
from fedge_coordinator.status import Status

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
MOST_RELEASES = 10


def exposition(view: FleetView) -> bytes:
    registry = CollectorRegistry()
    registry.register(_Fleet(view))
    return generate_latest(registry)


class _Fleet(Collector):
    def __init__(self, view: FleetView) -> None:
        self._view = view

    def collect(self) -> Iterator[Metric]:
        status, devices = self._view.status, self._view.devices
        yield _gauge("coordinator_up", "Whether a coordinator is running on the folder", status.coordinator)
        states, troubles = Counter(row.state for row in devices), Counter(row.trouble for row in devices)
        by_state = {state: states[state] for state in ("enrolled", "online", "revoked")}
        yield _gauges("devices", "Devices", "state", by_state | {"offline": len(devices) - sum(by_state.values())})
        by_trouble = {trouble.replace(" ", "_"): troubles[trouble] for trouble in get_args(Trouble)}
        yield _gauges(
            "devices_in_trouble", "Devices that need attention, by their gravest reason", "reason", by_trouble
        )
        if rollout := status.rollout:
            yield _gauge("release", "The release that boards are told to serve", rollout.serving)
            places = {place: getattr(rollout, place) for place in ("switched", "pending", "away", "refused")}
            yield _gauges("rollout_boards", "Boards, as to that release", "place", places)
            commonest = {str(number): count for number, count in Counter(rollout.boards).most_common(MOST_RELEASES)}
            yield _gauges("release_boards", "Boards that serve each release; 0 is none", "release", commonest)
        if self._view.run:
            yield from _run(status, self._view.run)
            yield from _scores(status, self._view.run)


def _run(status: Status, run: RunView) -> Iterator[Metric]:
    yield _gauges("run", "The number of the latest run", "name", {status.job or "": status.run or 0})
    now = "stopped" if status.stopped else status.state
    yield _gauges(
        "run_state", "1 for its state", "state", {each: each == now for each in (*get_args(State), "stopped")}
    )
    yield _gauge("rounds_planned", "Rounds that its job asks for", status.rounds)
    yield CounterMetricFamily("fedge_run_rounds", "Rounds that it has finished", status.round)
    yield CounterMetricFamily("fedge_run_seconds", "Time that it has taken", status.seconds)
    traffic = CounterMetricFamily("fedge_run_bytes", "Its traffic", labels=["direction"])
    traffic.add_metric(["up"], status.bytes_up)
    traffic.add_metric(["down"], status.bytes_down)
    yield traffic
    if last := run.last_round:
        yield _gauge("last_round_seconds", "The length of its last round", last.end - last.start)
        outcomes = {"counted": last.counted, "left_out": last.left_out}
        yield _gauges("last_round_devices", "Devices in its last round", "outcome", outcomes)
    if status.epsilon is not None and status.epsilon_budget:
        yield _gauge("epsilon_spent", "Of differential privacy", status.epsilon)
        yield _gauge("epsilon_budget", "Of differential privacy", status.epsilon_budget)


def _scores(status: Status, run: RunView) -> Iterator[Metric]:
    scores = GaugeMetricFamily("fedge_score", "Its latest scores", labels=["on", "metric"])
    for name, measure in run.measures.items():
        for on, found in ("validation", status.validation), ("holdout", status.holdout):
            if name in found:
                scores.add_metric([on, name], found[name])
        if values := [each[name] for each in status.holdout_domains.values() if name in each]:
            scores.add_metric(["worst_domain", name], min(values) if measure.share else max(values))
    yield scores


def _gauge(name: str, meaning: str, value: float) -> Metric:
    return GaugeMetricFamily(f"fedge_{name}", meaning, value)


def _gauges(name: str, meaning: str, label: str, values: Mapping[str, float]) -> Metric:
    family = GaugeMetricFamily(f"fedge_{name}", meaning, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family
