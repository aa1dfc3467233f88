"""Which devices are kept out of training, so that the model is scored on data from places that it never saw."""

from collections import Counter
from collections.abc import Sequence

from fedge_core.errors import DataError, nearest
from fedge_core.names import fold
from fedge_learning.advice.pool import Pool, added
from fedge_learning.advice.target import Target

SHARE = 5  # one domain in so many
FEWEST_DOMAINS, MOST_HELD = 3, 50
LEFT = 0.25  # of each class's rows, and of all rows, at least this share stays in training


def choose(pool: Pool, target: Target, domains: dict[str, str], asked: Sequence[str] | None) -> list[str]:
    """`domains` gives each device's. Evenly spaced ones are preferred, as neighbouring names are often alike."""
    members: dict[str, list[str]] = {}
    for device in pool.devices:
        members.setdefault(domains[device], []).append(device)
    if asked is not None:
        for name in asked:
            if name not in members:
                raise DataError(f'--holdout: there is no domain "{name}" with usable data; {nearest(name, members)}')
        if members.keys() <= set(asked):
            raise DataError("--holdout leaves no device to train")
        return list(dict.fromkeys(asked))

    def rows(domain: str) -> Counter[str]:
        classes = ({fold(name): n for name, n in target.counts.get(device, {}).items()} for device in members[domain])
        return added([*classes, {"": sum(pool.devices[device].rows for device in members[domain])}])

    names = list(members)
    wanted = min(round(len(names) / SHARE), MOST_HELD) if len(names) >= FEWEST_DOMAINS else 0
    if tests := [name for name in names if fold(name) == "test" and len(names) > 1]:
        return tests
    # A held-out device that cannot be scored would fail the run.
    usual = {name for name, column in pool.columns.items() if column.absent < 0.5}
    whole = {name for name, found in pool.devices.items() if usual <= {fold(column.name) for column in found.columns}}
    spaced = dict.fromkeys(names[:: -max(len(names) // max(wanted, 1), 1)] + names[::-1])
    order = sorted(
        (name for name in spaced if whole.issuperset(members[name])),
        key=lambda name: any(pool.devices[device].problems for device in members[name]),
    )
    total, learnt = added(map(rows, names)), {"", *map(fold, target.classes)}
    held: list[str] = []
    gone: Counter[str] = Counter()
    for name in order:
        if len(held) == wanted:
            break
        after = gone + rows(name)
        if all(after[key] <= (1 - LEFT) * total[key] for key in learnt):
            held, gone = [*held, name], after
    return sorted(held, key=names.index)
