"""Which methods go together, and that all that may do so do."""

from itertools import combinations, cycle, product

import pytest

import toys
from fedge import Fleet
from fedge_core.errors import JobError
from fedge_learning.choice import settled
from fedge_learning.methods import METHODS as EVERY_METHOD

METHODS = [name for name in EVERY_METHOD if name not in ("mixture", "blackout", "distill")]  # which need other jobs
OPTIMIZERS, WEIGHTS = ("fedavgm", "fedadam", "fedyogi", "feddyn"), ("equal", "ga")
UNLABELLED, LABELLED = ("pretrain", "consistency"), ("fedsr", "fediir", "fedadg", "fpl")
LOCAL = "fedper", "fedbn"
REFUSED = {
    *map(frozenset, [*combinations(OPTIMIZERS, 2), WEIGHTS, LOCAL, ("scaffold", "feddyn")]),
    *(frozenset(("ridge", name)) for name in METHODS if name not in ("ridge", "replay")),
    *map(frozenset, product(UNLABELLED, LABELLED)),
}
# Between them, these hold every pair that is not refused. Each has the methods for few labels, or those that they bar.
LARGEST = [
    [*chosen, *(name for name in METHODS if not any({name, one} in REFUSED or name == one for one in chosen))]
    for number, optimizer in enumerate(OPTIMIZERS)
    for chosen in zip(
        [optimizer] * 2, WEIGHTS, ["pretrain", "fpl"][:: (-1) ** number], LOCAL[:: (-1) ** (number // 2)], strict=True
    )
]


def method(name, **training):
    return settled(toys.job(training={"method": name} | training)).training


def test_exactly_the_pairs_that_cannot_work_together_are_refused():
    for pair in combinations(METHODS, 2):
        if frozenset(pair) in REFUSED:
            with pytest.raises(JobError, match=f'"{pair[0]}" cannot go with "{pair[1]}": '):
                method("+".join(pair))
        elif pair == ("ridge", "replay"):
            assert method("ridge+replay").rounds == 1
        else:
            assert any(set(pair) <= set(names) for names in LARGEST)


@pytest.mark.parametrize(("names", "schedule"), [*zip(LARGEST, cycle(["sync", "paced", "async"]))])
def test_all_the_others_learn_together_under_compression_and_each_schedule(tmp_path, waves, names, schedule):
    training = {"method": "+".join(names), "schedule": schedule, "rounds": 8, "lr": 0.03}
    assert toys.run(tmp_path, waves, toys.job(training=training)).state == "done"
    first, last = (entry.holdout.metrics for entry in Fleet(tmp_path).history() if entry.holdout)
    assert last["loss"] < first["loss"]


def test_the_order_of_the_names_makes_no_difference():
    assert method("swa + fedprox+default") == method("default+fedprox+swa")


def test_a_named_method_takes_over_the_recipes_part_and_its_own_defaults_come_first():
    chosen = method("default+fedadam")
    assert (chosen.method, chosen.server_momentum, chosen.lr_decay) == ("fedadam+randomize+smoothing", 0.9, "cosine")
    assert method("default+fedadam", server_momentum=0.5).server_momentum == 0.5


def test_fedavg_is_the_textbook_algorithm():
    chosen = method("fedavg")
    assert (chosen.method, chosen.server_momentum, chosen.lr_decay, chosen.clip) == ("fedavg", 0, "none", None)


def test_settling_twice_changes_nothing():
    once = settled(toys.job(training={"method": "default+ga"}))
    assert settled(once) == once


@pytest.mark.parametrize(
    ("sections", "words"),
    [
        ({"training": {"method": "default+fedporx"}}, 'no method "fedporx"; did you mean "fedprox"'),
        ({"methods": {"fedprox": {"nu": 1}}}, 'unknown key "methods.fedprox.nu"'),
        ({"methods": {"fedprox": {"mu": "high"}}}, "methods.fedprox.mu: expected a number"),
        ({"methods": {"fedavg": {"mu": 1}}}, "that table has none"),
        ({"training": {"method": "ridge"}, "clusters": {"count": 2}}, '"ridge" does not suit.*needs two rounds'),
    ],
)
def test_mistakes_are_named(sections, words):
    with pytest.raises(JobError, match=words):
        settled(toys.job(**sections))
