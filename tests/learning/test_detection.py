import numpy as np
import pytest
import torch

from fedge_core.codings import Exact
from fedge_core.job import Data
from fedge_core.job_file import parse_job
from fedge_core.learner import Tally
from fedge_core.plan import Upload
from fedge_learning import distortions, rounds
from fedge_learning.choice import settled
from fedge_learning.detection import precision
from fedge_learning.detection.boxes import USUAL_SIZE, Truth
from fedge_learning.detection.decoding import Found
from fedge_learning.tasks.detection import Detection

TASK = Detection(Data(kind="images", task="detection", shape=(1, 60, 80), classes=("a", "b"), max_boxes=4))


def labels(*boxes):
    """One image's, from boxes in its pixels."""
    rows = torch.tensor([*boxes, *[[0, 0, 0, 0, -1, 0]] * (4 - len(boxes))]).float()
    return (rows / torch.tensor([80, 60, 80, 60, 1, 1]))[None]


def outputs_with(*boxes):
    """Each box, with its class and logit, comes from the given cell."""
    outputs = torch.zeros(1, *TASK.shape)
    outputs[:, :2] = -30
    for left, top, right, bottom, index, logit, row, column in boxes:
        offset = (left + right) / 16 - column - 0.5, (top + bottom) / 16 - row - 0.5
        outputs[0, 2:, row, column] = torch.tensor(
            [*offset, *np.log(np.array([right - left, bottom - top]) / 8 / USUAL_SIZE)]
        )
        outputs[0, index, row, column] = logit
    return outputs


def iou(a, b):
    shared = max(0, min(a[2], b[2]) - max(a[0], b[0])) * max(0, min(a[3], b[3]) - max(a[1], b[1]))
    return shared / ((a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - shared)


def plain_ap(images, index, threshold):
    """COCO's definition, one detection at a time, with every score kept."""
    marks, objects = [], 0
    for found, true in images:
        free = [box for box in true if box[4] == index and not box[5]]
        objects += len(free)
        for *box, _, score in (each for each in found if each[4] == index):
            best = max(free, key=lambda other: iou(box, other), default=None)
            if best and iou(box, best) >= threshold:
                free.remove(best)
                marks.append((score, 1))
            elif not any(other[4] == index and other[5] and iou(box, other) >= threshold for other in true):
                marks.append((score, 0))
    hits = np.cumsum([hit for _, hit in sorted(marks, reverse=True)])
    precisions = hits / np.arange(1, len(hits) + 1)
    return np.mean([precisions[100 * hits >= recall * objects].max(initial=0) for recall in range(101)])


def test_map_from_summed_counts_is_that_of_a_plain_reference():
    """Crowded images, so that detections compete for boxes. No two scores share a bin, and one class never occurs."""
    random, size, slots, most = np.random.default_rng(0), 10, 8, 18
    low = random.uniform(0, 0.25, (size, slots, 2))
    kinds = random.integers(-1, 2, (size, slots, 1)), random.random((size, slots, 1)) < 0.15
    true = np.concatenate([low, low + random.uniform(0.4, 0.6, low.shape), *kinds], 2)
    found = true[:, random.integers(slots, size=most)]
    found[..., :4] += random.normal(0, 0.03, (size, most, 4))
    found[..., 4] %= 3
    bins = np.sort(random.permutation(precision.BINS)[: size * most].reshape(size, most))
    found[..., 5] = (1 - (bins + 0.5) / precision.BINS) ** 2

    rows, truth = torch.tensor(found).float(), Truth.of(torch.tensor(true).float())
    detections = Found(rows[..., :4].transpose(1, 2), rows[..., 5], rows[..., 4].long())
    first = (torch.arange(size) < 4).float()
    counts = sum(precision.counts(detections, truth, 3, mask) for mask in (first, 1 - first))
    images = [*zip(found.tolist(), true.tolist(), strict=True)]
    expected = [np.mean([plain_ap(images, index, at) for index in (0, 1)]) for at in precision.THRESHOLDS]
    assert expected[0] > 0.5 > expected[7] > 0
    assert precision.mean_precisions(counts, truth.objects(3).sum(0)).tolist() == pytest.approx(expected)


def test_decoding_keeps_the_best_box_of_each_object():
    outputs = outputs_with(
        (8, 8, 40, 40, 0, 3, 2, 2),
        (60, 50, 70, 58, 0, 2.5, 2, 3),  # beside a higher peak
        (16, 8, 48, 40, 0, 2, 2, 5),  # the first object again
        (24, 8, 56, 40, 0, 1, 5, 5),  # overlaps only that repeat by half
        (8, 8, 40, 70, 1, 0, 7, 9),
    )
    scores, boxes, classes = (each[0] for each in TASK.answers({}, outputs))
    assert scores.tolist() == pytest.approx([0.9526, 0.7311, 0.5, 0], abs=1e-4)
    assert classes[:3].tolist() == [0, 0, 1]
    assert (boxes[:3] * torch.tensor([80, 60] * 2)).round().tolist() == [
        [8, 8, 40, 40],
        [24, 8, 56, 40],
        [8, 8, 40, 60],
    ]


def test_minimizing_the_loss_gives_back_the_boxes():
    boxes = [[3, 5, 50, 44, 0, 0], [61, 50, 66, 59, 0, 0], [40, 10, 75, 30, 1, 0]]
    batch = {"batch/y": labels(*boxes), "batch/mask": torch.ones(1)}
    outputs = torch.zeros(1, *TASK.shape, requires_grad=True)
    for rate in np.geomspace(0.5, 0.001, 100):
        [slope] = torch.autograd.grad(TASK.losses(batch, outputs).sum(), outputs)
        outputs.data -= rate * slope.sign()
    scores = TASK.metrics({name: value.numpy() for name, value in TASK.score(batch, outputs.detach()).items()})
    assert scores["map"] == 1


def test_a_difficult_box_is_neither_an_object_nor_background():
    def slope(*boxes):
        outputs = torch.zeros(1, *TASK.shape, requires_grad=True)
        return torch.autograd.grad(TASK.losses({"batch/y": labels(*boxes)}, outputs).sum(), outputs)[0][0, :, 2, 2]

    assert slope([8, 8, 32, 32, 0, 0])[0] < 0 < slope()[0]
    assert slope([8, 8, 30, 30, 0, 1]).ne(0).tolist() == [False, True, False, False, False, False]


def test_background_alone_has_a_loss_and_no_map():
    batch = {"batch/y": labels(), "batch/mask": torch.ones(1)}
    assert [*TASK.metrics({name: value.numpy() for name, value in TASK.score(batch, outputs_with()).items()})] == [
        "loss"
    ]


def test_boxes_move_with_their_images():
    torch.manual_seed(0)
    x = torch.zeros(40, 1, 60, 80)
    x[:, :, 4:20, 50:74] = 1
    view = distortions.view_of(x, 0.3, 0.3, True)
    moved = TASK.reframed(labels([50, 4, 74, 20, 1, 0]).expand(40, -1, -1), view)
    assert (moved[:, 1:, 4] == -1).all()
    assert {(1, 0), (1, 1), (-1, 1)} == {tuple(row) for row in moved[:, 0, 4:].tolist()}  # whole, cut, and gone
    for image, (*box, index, _) in zip(distortions.reframed(x, view)[:, 0], moved[:, 0].tolist(), strict=True):
        if len(lit := (image > 0.5).nonzero().flip(1)):
            assert index == 1
            corners = [*lit.amin(0).tolist(), *(lit.amax(0) + 1).tolist()]
            assert np.multiply(box, [80, 60] * 2) == pytest.approx(corners, abs=0.51)


def test_an_export_may_list_its_boxes_in_another_order_but_not_move_them():
    random = np.random.default_rng(0)
    expected = [random.random((2, 20)), random.random((2, 20, 4)), random.integers(2, size=(2, 20))]
    found = [each[:, ::-1].copy() for each in expected]
    found[1][0, 0] = 0
    assert all(map(np.array_equal, TASK.aligned(found, expected), expected))
    found[1] += 0.01
    assert np.abs(TASK.aligned(found, expected)[1] - expected[1]).max() == pytest.approx(0.01)


def test_the_default_recipe_has_nesterovs_momentum_on_the_coordinator():
    data = {"kind": "images", "task": "detection", "shape": [3, 16, 16], "classes": ["a"]}
    job, memory = settled(parse_job({"name": "job", "data": data})), {}
    uploads = (Upload("model/w", Exact(), "mean", "update", "train"),)
    for change, step in (1, 1 + 0.7 * 1), (-2, -2 + 0.7 * (0.7 - 2)):
        proposal = rounds.server(job, Tally({"model/w": np.float32([change])}, uploads, {}, memory, 4))
        memory = proposal.memory
        assert proposal.changes["model/w"] == pytest.approx([0.7 * step])
