"""Sums up the chosen trials: each method's scores over domains and seeds, and how sure its lead is."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean, stdev

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

from fedge_coordinator.comparison.folds import Folds
from fedge_coordinator.comparison.records import (
    BASELINES,
    Comparison,
    Design,
    Difference,
    Row,
    Standing,
    error,
)
from fedge_coordinator.records import confusion_of_all
from fedge_core.errors import listed
from fedge_core.job import Job
from fedge_core.tasks import TASKS, TaskName

REFERENCE = "fedavg"
CONFIDENCE = 0.95
MOST_NOTES = 10

Table = dict[str, NDArray[np.float64]]  # by domain, a score for each seed


def summed_up(
    job: Job, design: Design, folds: Folds, rows: Sequence[Row], simulated: bool, notes: Sequence[str]
) -> Comparison:
    seeds, metric = tuple(range(job.seed, job.seed + design.seeds)), design.metric
    names = [name for name in (*dict.fromkeys(design.methods), *BASELINES) if any(row.method == name for row in rows)]
    chosen = {name: [row for row in rows if row.method == name and row.chosen] for name in names}
    tables = {name: _table(own, metric, seeds) for name, own in chosen.items()}
    reference = REFERENCE if REFERENCE in names else names[0]
    standings = {
        name: _standing(chosen[name], table, {} if name == reference else tables[reference], metric, job.data.task)
        for name, table in tables.items()
        if table
    }
    return Comparison(
        job=job.name,
        simulated=simulated,
        metric=metric,
        classes=job.data.class_names if any(each.confusion for each in standings.values()) else (),
        folds=folds,
        seeds=seeds,
        reference=reference,
        standings=standings,
        rows=list(rows),
        notes=(*_few(notes), *_doubts(rows, chosen, tables, folds, design)),
    )


def _table(rows: Sequence[Row], metric: str, seeds: Sequence[int]) -> Table:
    """A seed that a domain was not scored on, as with a device that is alone, takes the mean of the others."""
    found: dict[str, dict[int, list[float]]] = {}
    for row in rows:
        for domain, scored in row.result.domains.items():
            if metric in scored.metrics:  # a domain with no labelled anomaly has no AUROC
                found.setdefault(domain, {}).setdefault(row.seed, []).append(scored.metrics[metric])
    means = {domain: {seed: fmean(each) for seed, each in found[domain].items()} for domain in sorted(found)}
    return {domain: np.array([own.get(seed, fmean(own.values())) for seed in seeds]) for domain, own in means.items()}


def _standing(rows: Sequence[Row], table: Table, reference: Table, metric: str, task: TaskName) -> Standing:
    domains = {domain: float(scores.mean()) for domain, scores in table.items()}
    worst = max(domains, key=lambda domain: error(metric, domains[domain]))
    scored = [item for row in rows for item in row.result.domains.items()]
    sizes = {domain: each.samples for domain, each in scored}
    seeds = sorted({row.seed for row in rows})
    done = [row.result for row in rows if row.result.state == "done"]
    costs = done or [row.result for row in rows]
    return Standing(
        domains=domains,
        mean=fmean(domains.values()),
        spread=stdev(domains.values()) if len(domains) > 1 else None,
        seed_spread=stdev(np.mean(list(table.values()), 0).tolist()) if len(seeds) > 1 else None,
        weighted=float(np.average(list(domains.values()), weights=[sizes[domain] for domain in domains])),
        worst=domains[worst],
        worst_domain=worst,
        metrics={
            name: float(np.mean(list(scores.values())))
            for name in (*TASKS[task].metrics, metric)
            if (scores := _table(rows, name, seeds))
        },
        confusion=confusion_of_all(each.confusion for _, each in scored),
        difference=_difference(table, reference, metric),
        trials=len(rows),
        failed=len(rows) - len(done),
        bytes=fmean(result.bytes_up + result.bytes_down for result in costs),
        seconds=fmean(result.seconds for result in costs),
        wall_seconds=fmean(result.wall_seconds for result in costs),
    )


def _difference(table: Table, reference: Table, metric: str) -> Difference | None:
    if not (shared := [domain for domain in table if domain in reference]):
        return None
    own, other = (np.array([scores[domain] for domain in shared]) for scores in (table, reference))
    errors = [[error(metric, score) for score in scores.mean(1).tolist()] for scores in (own, other)]
    wins = sum(mine < theirs for mine, theirs in zip(*errors, strict=True))
    ratio = sum(errors[0]) / sum(errors[1]) if sum(errors[1]) > 0 else None
    return Difference(float((own - other).mean()), margin(own - other), wins, len(shared), ratio)


def margin(differences: NDArray[np.float64]) -> float | None:
    """Of the mean of [domain, seed], with both taken as drawn at random: a two-way analysis of variance.

    A seed's luck is shared by all domains, so it does not average out over them. Where it shows, it is added to their
    variance, with Satterthwaite's degrees of freedom.
    """
    domains, seeds = differences.shape
    if domains == 1 or seeds == 1:
        size = differences.size
        return student(size - 1) * float(differences.std(ddof=1)) / size**0.5 if size > 1 else None
    by_domain, by_seed = differences.mean(1), differences.mean(0)
    rest = differences - by_domain[:, None] - by_seed + differences.mean()
    noise = np.square(rest).sum() / ((domains - 1) * (seeds - 1)) / differences.size
    parts = np.array([by_domain.var(ddof=1) / domains, max(0, by_seed.var(ddof=1) / seeds - noise)])
    if not (variance := float(parts.sum())):
        return 0.0
    return student(1 / float(np.sum((parts / variance) ** 2 / [domains - 1, seeds - 1]))) * float(np.sqrt(variance))


def student(freedom: float) -> float:
    """Student's two-sided quantile."""
    return float(stdtrit(freedom, (1 + CONFIDENCE) / 2))


def _doubts(
    rows: Sequence[Row], chosen: Mapping[str, Sequence[Row]], tables: Mapping[str, Table], folds: Folds, design: Design
) -> Iterator[str]:
    """What a reader of the standings should know."""
    tried = {name: {repr(row.settings) for row in rows if row.method == name} for name in chosen}
    budget = max(map(len, tried.values()))
    for name, own in chosen.items():
        if failed := [row.result for row in own if row.result.state != "done"]:
            yield (
                f"{name}: {len(failed)} of {len(own)} chosen trials failed, and count with the scores of the "
                f"untrained model where they have no others; {failed[0].reason}"
            )
        if unscored := [domain for fold in folds.values() for domain in fold if domain not in tables[name]]:
            yield f"{name} has no score on {listed(unscored)}, so its figures cannot be set beside the others'"
        if len(tried[name]) < budget and name not in (*design.untuned, *BASELINES):
            yield f"{name} has only {len(tried[name])} of {budget} settings to try"
        if len(tried[name]) > 1 and any(
            row.result.trained and design.metric not in row.result.validation for row in own
        ):
            yield f"{name}: some trials had too little validation data to choose by, and took the first settings"
        if name not in BASELINES:
            yield from _edges(name, [row for row in rows if row.method == name])
    sizes = {(domain, scored.samples) for row in rows for domain, scored in row.result.domains.items()}
    if uneven := sorted(domain for domain, times in Counter(domain for domain, _ in sizes).items() if times > 1):
        yield f"the trials did not all score the same number of samples of {listed(uneven)}"
    notes = (note for own in chosen.values() for row in own if not row.device for note in row.result.notes)
    yield from _few(list(dict.fromkeys(notes)))


def _edges(name: str, rows: Sequence[Row]) -> Iterator[str]:
    """A method whose best value is the last on offer may have been sold short."""
    choices = {row.fold: row.settings for row in rows if row.chosen}
    for key in rows[0].settings:
        values = [row.settings.get(key) for row in rows]
        numbers = sorted({value for value in values if type(value) in (int, float) and value is not None})
        for word, edge in (("smallest", numbers[0]), ("largest", numbers[-1])) if len(numbers) > 2 else ():
            if edge and 2 * (times := sum(each.get(key) == edge for each in choices.values())) > len(choices):
                yield (
                    f"{name} chose the {word} {key} on offer, {edge:g}, in {times} of {len(choices)} folds; "
                    "a wider grid may do better"
                )


def _few(notes: Sequence[str]) -> list[str]:
    return [*notes[:MOST_NOTES], *[f"and {len(notes) - MOST_NOTES:,} more such notes"] * (len(notes) > MOST_NOTES)]
