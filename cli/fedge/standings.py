"""Puts a comparison into words and tables."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

from fedge import display, scores
from fedge_coordinator.comparison import sheet
from fedge_coordinator.comparison.records import ALONE, BASELINES, Comparison, Row, Standing, describe, error
from fedge_core import tasks
from fedge_core.errors import counted, listed, printable

MOST_DOMAINS, MOST_CLASSES, MOST_MISTAKES, MOST_COLUMNS = 30, 12, 8, 8


def is_share(metric: str) -> bool:
    return tasks.metric(metric).share


def score(metric: str, value: float) -> str:
    return tasks.metric(metric).shown(value, 1)


def gap(metric: str, value: float, sign: str = "") -> str:
    """A difference of scores: in points, if they are shares."""
    return f"{100 * value:{sign}.1f}" if is_share(metric) else f"{value:{sign}.3g}"


def trial(row: Row) -> str:
    result, where = row.result, " ".join(filter(None, (row.method, row.device, row.fold and f"without {row.fold}")))
    what = ", ".join(filter(None, (where, f"seed {row.seed}", describe(row.settings))))
    return f"{what}: {result.reason or 'validation ' + (scores.headline(result.validation, 1) or 'none')}"


def heading(found: Comparison) -> str:
    domains = sum(map(len, found.folds.values()))
    counts = (domains, "unseen domain"), (len(found.folds), "fold"), (len(found.seeds), "seed")
    words = ", ".join(counted(*each) for each in counts)
    return f'"{found.job}", {"simulated" if found.simulated else "on the fleet"}: {words}'


def report(found: Comparison, folder: Path) -> list[str]:
    files = [folder / name for name in (sheet.CSV, sheet.JSON, sheet.PLOT, sheet.CONFUSION_PLOT)]
    loners = len({row.device for row in found.rows if row.device})
    parts = (
        list(_confusion(found)),
        _by_domain(found),
        _choices(found),
        [heading(found), *_summary(found), *[f"{ALONE} is the mean of {loners} devices' own models"] * (loners > 1)],
        list(_verdicts(found)),
        [f"note: {note}" for note in found.notes],
        [f"wrote {', '.join(str(file) for file in files if file.exists())}"],
    )
    return [printable(line) for part in parts if part for line in ("", *part)][1:]


def _summary(found: Comparison) -> list[str]:
    metric, others = found.metric, next((each.metrics for each in found.standings.values()), {})

    def own(name: str, each: Standing) -> list[str]:
        federated = name not in BASELINES
        return [
            *(name, score(metric, each.mean)),
            *("" if spread is None else gap(metric, spread) for spread in (each.spread, each.seed_spread)),
            f"{score(metric, each.worst)} {each.worst_domain}",
            *(score(other, each.metrics[other]) for other in others if other != metric),
            *(display.size(each.bytes) * federated, display.duration(each.seconds) * federated),
            display.duration(each.wall_seconds) * found.simulated,
            f"{each.failed} of {each.trials}" * bool(each.failed),
        ]

    header = (
        *("method", tasks.metric(metric).title, "sd domains", "sd seeds", "worst domain"),
        *(tasks.metric(other).title for other in others if other != metric),
        *("traffic", "fleet time", "time here", "failed"),
    )
    rows = [own(*item) for item in found.standings.items()]
    used = [at for at in range(len(header)) if any(row[at] for row in rows)]
    return display.table([header[at] for at in used], [[row[at] for at in used] for row in rows]) if rows else []


def _verdicts(found: Comparison) -> Iterator[str]:
    metric, rows = found.metric, []
    for name, standing in found.standings.items():
        if each := standing.difference:
            low, high = (each.mean + sign * (each.margin or 0) for sign in (-1, 1))
            better = error(metric, each.mean) < error(metric, 0)
            failed = bool(standing.failed or found.standings[found.reference].failed)
            clear = each.margin is not None and abs(each.mean) > each.margin
            rows.append(
                (
                    name,
                    gap(metric, each.mean, "+") + " points" * is_share(metric),
                    "unknown" if each.margin is None else f"{gap(metric, low, '+')} to {gap(metric, high, '+')}",
                    "" if each.error_ratio is None else f"{each.error_ratio:.2f} times",
                    f"{each.wins} of {each.domains}",
                    (("better" if better else "worse") if clear else "not clear") + ", with failed trials" * failed,
                )
            )
    if rows:
        title = tasks.metric(metric).title
        header = f"against {found.reference}", title, "95% interval", "error", "domains won", "verdict"
        yield from display.table(header, rows)


def _by_domain(found: Comparison) -> list[str]:
    """Of many domains, those on which the first method does worst."""
    metric, standings = found.metric, found.standings
    domains = list(first := next((each.domains for each in standings.values()), {}))
    shown = sorted(sorted(domains, key=lambda domain: -error(metric, first[domain]))[:MOST_DOMAINS])
    if len(domains) < 2 or len(standings) > MOST_COLUMNS:
        return []
    rows = (
        (
            domain,
            *(score(metric, each.domains[domain]) if domain in each.domains else "" for each in standings.values()),
        )
        for domain in shown
    )
    hidden = [f"and {len(domains) - len(shown):,} better ones, in {sheet.JSON}"] * (len(domains) > len(shown))
    return display.table(("held out", *standings), rows) + hidden


def _choices(found: Comparison) -> list[str]:
    """Each method's chosen settings, with their validation score and the folds that chose them."""
    chosen: dict[tuple[str, str], list[Row]] = {}
    for row in found.rows:
        if row.chosen and row.settings and row.method != ALONE:
            chosen.setdefault((row.method, describe(row.settings)), []).append(row)

    def validation(rows: list[Row]) -> str:
        values = [row.result.validation[found.metric] for row in rows if found.metric in row.result.validation]
        return score(found.metric, fmean(values)) if values else ""

    rows = [
        (*key, validation(chosen[key]), listed(list(dict.fromkeys(row.fold for row in chosen[key])), 3))
        for key in sorted(chosen, key=lambda key: [*found.standings, key[0]].index(key[0]))
    ]
    return display.table(("method", "chosen by validation", "score", "in folds"), rows) if rows else []


def _confusion(found: Comparison) -> Iterator[str]:
    """The first method's: whole if it has few classes, and otherwise its commonest mistakes."""
    if not found.classes or not found.standings:
        return
    (name, standing), classes, totals = next(iter(found.standings.items())), found.classes, Counter[int]()
    for true, _, count in standing.confusion:
        totals[true] += count
    shares = {(true, answer): count / totals[true] for true, answer, count in standing.confusion}
    if len(classes) <= MOST_CLASSES:
        yield f"{name}'s answers on held-out domains, in percent of each class"
        numbers = range(len(classes))
        rows = (
            (f"{true + 1} {classes[true]}", *(f"{100 * shares.get((true, answer), 0):3.0f}" for answer in numbers))
            for true in sorted(totals)
        )
        yield from display.table(("class", *(f"{number + 1:3}" for number in numbers)), rows)
    elif mistakes := sorted((cell for cell in shares if cell[0] != cell[1]), key=lambda cell: -shares[cell]):
        cells = ((classes[true], classes[answer], f"{shares[true, answer]:.0%}") for true, answer in mistakes)
        yield from display.table(("class", f"which {name} takes for", "share"), list(cells)[:MOST_MISTAKES])
