"""A board's own classifier from samples with no labels.

First it tries its own normalization statistics (Li et al., 2016). Then it trains on the model's sure answers as
pseudo-labels, and to be sure of the others (SHOT; Liang et al., 2020). SHOT draws the mix of classes to an even one,
which would invent classes at a skewed site. Here the mix is held where it was. So is the size of the logits: the
cheapest way to be sure is to swell every feature, which moves no answer, and makes every input look novel.

No label can tell whether all this helped, so it is called off at each sign that it could hurt.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fedge_core.fitting import DOUBT
from fedge_core.job import Job
from fedge_core.plan import START
from fedge_learning import tuning
from fedge_learning.front import MEAN, MEL_MEAN, MEL_STD, STD
from fedge_learning.network import Named, Network
from fedge_learning.routine import Routine, once, summed

# Sums over the samples, with a row for the model before a change and one for the model after it.
MIXES, VOTES = "local/adapt/mixes", "local/adapt/votes"
SURE_ONES = "local/adapt/sure"  # the samples of which the first was sure, and those of them on which the second agrees
MOMENTS, MIX = "local/adapt/moments", "local/adapt/mix"

FEWEST, EACH = 100, 10  # samples: in all, and for each class of the job
MOST = 1000  # samples that are looked at
STEPS, PACE = 40, 0.25  # and the learning rate, as a share of fine-tuning's
SURE, PSEUDO = 0.8, 0.3  # the probability from which an answer is a pseudo-label, and their weight in the loss
SHARPER = 2.0  # times the logits, in that loss
RAREST = 0.25  # of an even share of the answers, that each class must have
AGREEMENT = 0.95  # the share of sure answers that a change must leave
SHIFT = 0.15  # the share of all answers by which it may move the mix of classes
# A board's input statistics also differ by its mix of classes. So they are used only if they are this far from the
# fleet's, in deviations and their logarithms, and then fewer of the global model's sure answers need stand.
GROSS, GROSS_AGREEMENT = 0.7, 0.8
DOUBTS = (
    "it has too few samples to adapt on",
    "some class is rare or missing in its data, and adapting would forget that",
    "adapting changed too many answers",
)


class _Normalizing(NamedTuple):
    routine: Routine
    tensors: list[str]
    stands: Callable[[Named], Tensor]  # once its answers have been weighed


def fewest(job: Job) -> int:
    return min(MOST, max(FEWEST, EACH * len(job.data.classes)))


def adaptation(network: Network, job: Job) -> tuple[Routine, list[str]]:
    """The routine, and the tensors that it rewrites. After a doubt they are as they came."""
    normalizing, classes = _normalizing(network, job), network.task.outputs
    names = [*network.trained, *normalizing.tensors]
    sums = {MIXES: torch.zeros(2, classes), VOTES: torch.zeros(2, classes), SURE_ONES: torch.zeros(2)}

    def scores(tensors: Named, before: Sequence[str] = ()) -> Tensor:
        return network(tuning.as_it_came(tensors, before), tensors["batch/x"], train=False)[0]

    def weighing(name: str, changed: Sequence[str]) -> Routine:
        def weigh(tensors: Named) -> dict[str, Tensor]:
            both, mask = torch.stack([scores(tensors, changed), scores(tensors)]), tensors["batch/mask"]
            votes = torch.stack([network.task.groups(each.argmax(1)) for each in both]) * mask[:, None]
            sure = (both[0].softmax(1).amax(1) > SURE) * mask
            return {
                MIXES: ((SHARPER * both).softmax(2) * mask[:, None]).sum(1),
                VOTES: votes.sum(1),
                SURE_ONES: torch.stack([sure.sum(), (sure * (votes[0] * votes[1]).sum(1)).sum()]),
            }

        return summed(name, weigh, sums, "train").unsent.staged(most=MOST)

    def settle(tensors: Named) -> dict[str, Tensor]:
        votes, keep = tensors[VOTES][0], normalizing.stands(tensors)
        count, mix = votes.sum(), torch.where(keep, tensors[MIXES][1], tensors[MIXES][0])
        doubt = torch.where(count < fewest(job), 1.0, 2.0 * (votes.amin() < RAREST * count / classes))
        found = {name: torch.where(keep, tensors[name], tensors[START + name]) for name in normalizing.tensors}
        return found | {MIX: mix / count.clamp(min=1) + 1e-6, DOUBT: doubt} | {name: 0 * tensors[name] for name in sums}

    def loss(tensors: Named) -> Tensor:
        with torch.no_grad():
            teacher = scores(tensors, network.trained)
        labels = network.task.groups(teacher.argmax(1)) * (teacher.softmax(1).amax(1, keepdim=True) > SURE)
        own = scores(tensors)
        logs = (own * (SHARPER * _size(teacher) / _size(own))).log_softmax(1)
        mix = (answers := logs.exp()).mean(0) + 1e-6
        return -((answers + PSEUDO * labels) * logs).sum(1).mean() + (mix * (mix / tensors[MIX]).log()).sum()

    def conclude(tensors: Named) -> dict[str, Tensor]:
        doubt = torch.where(tensors[DOUBT] > 0, tensors[DOUBT], 3.0 * ~_is_mild(tensors))
        return {name: torch.where(doubt > 0, tensors[START + name], tensors[name]) for name in names} | {DOUBT: doubt}

    routine = Routine(tensors={MIX: torch.ones(classes), DOUBT: torch.zeros(())}) + normalizing.routine
    routine += weighing("adapt_try", normalizing.tensors) + once("adapt_settle", settle)
    routine += tuning.descent("adapt", network, job, network.trained, loss, STEPS, PACE * tuning.usual_lr(job))
    return routine + weighing("adapt_check", network.trained) + once("adapt_conclude", conclude), names


def _size(scores: Tensor) -> Tensor:
    centred = scores - scores.mean(1, keepdim=True)
    return ((centred * centred).mean() + 1e-6).sqrt()


def _agrees(tensors: Named, share: float) -> Tensor:
    return tensors[SURE_ONES][1] >= share * tensors[SURE_ONES][0]


def _is_mild(tensors: Named) -> Tensor:
    before, after = tensors[VOTES]
    return _agrees(tensors, AGREEMENT) & torch.le((after - before).abs().sum() / 2, SHIFT * before.sum())


def _normalizing(network: Network, job: Job) -> _Normalizing:
    """The model's running statistics, or else its input's. A table's means are what its rows say, and stay."""
    statistics = [name for name in network.statistics if network.tensors()[name].is_floating_point()]
    if statistics or not job.data.normalize or len(network.shape) < 2:
        return _Normalizing(tuning.restating("adapt_statistics", network, statistics), statistics, _is_mild)
    mean, std = (MEL_MEAN, MEL_STD) if job.model.mel_bands else (MEAN, STD)
    shape = network.front.tensors()[mean].shape

    def moments(tensors: Named) -> dict[str, Tensor]:
        """A channel that the board lacks is all zeros here, and is not counted."""
        z = network.front(tensors, tensors["batch/x"])[:, : shape[0]].flatten(2)
        squares = (z * z).mean(2)
        return {
            MOMENTS: (torch.stack([(squares > 0).float(), z.mean(2), squares]) * tensors["batch/mask"][:, None]).sum(1)
        }

    def own(tensors: Named) -> tuple[Tensor, Tensor]:
        """Each channel's mean and deviation, in the fleet's deviations."""
        counted, level, squares = (tensors[MOMENTS] / tensors[MOMENTS][0].clamp(min=1)).reshape(3, *shape)
        return level, (squares - level * level + 1 - counted).clamp(1e-2, 1e2).sqrt()

    def move(tensors: Named) -> dict[str, Tensor]:
        level, spread = own(tensors)
        return {mean: tensors[mean] + level * tensors[std], std: spread * tensors[std]}

    def stands(tensors: Named) -> Tensor:
        level, spread = own(tensors)
        return ((level * level + spread.log() ** 2).mean() > GROSS**2) & _agrees(tensors, GROSS_AGREEMENT)

    measuring = summed("adapt_moments", moments, {MOMENTS: torch.zeros(3, shape[0])}, "train").unsent.staged(most=MOST)
    return _Normalizing(measuring + once("adapt_input", move), [mean, std], stands)
