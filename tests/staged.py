"""A fleet's folder written by hand, so that the dashboard's figures can be worked out by hand."""

from msgspec import json

import toys
from fedge_coordinator.comparison import records as compared
from fedge_coordinator.records import Device, Entry, Member, RunState, Score, Timing
from fedge_coordinator.releases.rollout import RolloutState
from fedge_coordinator.scheduling.pace import Link, Speed
from fedge_coordinator.store import Store
from fedge_core.messages import Standing
from fedge_core.release import Aim, Bounds

# As markup, as a formula, as TeX, as a template and as a label of Prometheus.
NASTY = '=1+1</script><img src=x onerror="window.hit=1">$$\\frac$$ $view @x "},é'


def member(transit=1.0, step=0.1, steps=10, **fields):
    """By default a task takes it two seconds."""
    link, speed = Link(transit, 1000, transit, 1000), Speed(step, step * steps, 0.0)
    return Member("plant", link=link, speed=speed, samples=100, updates=1, **fields)


def fleet(folder, members, name="staged", classes=("a", "b"), holdout=("north", "south")):
    """With a run that has yet to finish a round."""
    job = toys.job(name=name, data={"classes": list(classes)}, evaluation={"holdout": list(holdout)})
    state = RunState(job=job, parameters=1000, normalizes=False, series=1, model=bytes(32), chain=[], members=members)
    with Store(folder, create=True, durable=False) as store, store.transaction():
        for each, found in members.items():
            store.put_device(Device(each, found.domain, bytes(32), bytes(32)))
        store.add_run(b"digest", state, {})
    return folder


def rounds(folder, count=1, left_out=None):
    """Round n ends at 10n seconds, 100n bytes up and 200n down. The model before it scores 1 - 1/(n + 1)."""
    with Store(folder, durable=False) as store:
        state, entries = store.run().state, []
        names = [name for name in state.members if name not in (left_out or {})][:3]
        for n in range(state.round + 1, state.round + count + 1):
            state.state, state.round, state.seconds = "running", n, 10.0 * n
            state.bytes_up, state.bytes_down = 100 * n, 200 * n
            state.validation = Score(n - 1, {"accuracy": 1 - 1 / (n + 1), "loss": 1 / n, "majority": 0.5}, 100)
            timings = tuple(
                Timing(name, 10_000 * (n - 1), 1000, 6000 - 1000 * at, 2000) for at, name in enumerate(names)
            )
            totals = state.model, state.bytes_up, state.bytes_down, state.seconds
            entries.append(
                Entry("train", n, tuple(names), left_out or {}, state.validation, None, *totals, timings=timings)
            )
        store.save_run(state, {}, entries, members=())


def finish(folder, failure="", majority=0.5):
    """The first held-out domain has 9 of 10 right, and the second 6 of 10."""
    with Store(folder, durable=False) as store:
        state = store.run().state
        state.state, state.detail = "failed" if failure else "done", failure
        first, second = state.job.evaluation.holdout
        domains = {first: {"accuracy": 0.9}, second: {"accuracy": 0.6}}
        confusions = {first: [(0, 0, 5), (1, 0, 1), (1, 1, 4)], second: [(0, 0, 1), (0, 1, 4), (1, 1, 5)]}
        pooled = {"accuracy": 0.75, "majority": majority}
        state.holdout = Score(state.round, pooled, 20, domains, (), confusions, {first: 10, second: 10})
        totals = state.model, state.bytes_up, state.bytes_down, state.seconds + 1
        store.save_run(state, {}, [Entry("score", state.round, (), {}, None, state.holdout, *totals)], members=())


def deploy(folder, releases):
    """The fleet is told to serve the newest of those that these devices have."""
    with Store(folder, durable=False) as store:
        newest = max(releases.values())
        store.set_rollout(
            RolloutState(serial=1, stage="passed", number=newest, serve=Aim(1, newest, bytes(32), Bounds()))
        )
        store.set_standings({name: Standing(1, 1, 1, number, bytes(32)) for name, number in releases.items()})


def compare(folder, best="default", reference="fedavg"):
    """It beats fedavg by 10 points, give or take 2."""

    def standing(north, south, difference, traffic):
        mean = (north + south) / 2
        figures = {"mean": mean, "weighted": mean, "spread": 0.1, "seed_spread": None, "worst": south, "metrics": {}}
        costs = {"trials": 2, "failed": 0, "bytes": traffic, "seconds": 60, "wall_seconds": 1}
        own = {"domains": {"north": north, NASTY: south}, "worst_domain": NASTY, "confusion": [(0, 0, 3), (0, 1, 1)]}
        return compared.Standing(difference=difference, **own, **figures, **costs)

    ahead = compared.Difference(0.1, 0.02, 2, 2, 0.5) if reference != best else None
    behind = None if ahead else compared.Difference(-0.1, 0.02, 0, 2, 2.0)
    standings = {best: standing(1.0, 0.8, ahead, 3e6), "fedavg": standing(0.9, 0.7, behind, 2e6)}
    failed = compared.Row(
        "fedavg", "north", "", 0, {"training.lr": 1}, False, compared.Result(state="failed", reason=NASTY)
    )
    found = compared.Comparison(
        job="staged",
        simulated=True,
        metric="accuracy",
        classes=("a", "b"),
        folds={"north": ("north",), NASTY: (NASTY,)},
        seeds=(0,),
        reference=reference,
        standings=standings,
        rows=[failed],
        notes=(),
    )
    folder.mkdir(exist_ok=True)
    (folder / "compare.json").write_bytes(json.encode(found))
