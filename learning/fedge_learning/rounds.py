"""A round of training, on the device and on the coordinator: FedAvg's, as the job's methods change it.

Each device trains from the global model and uploads its change. The coordinator takes their mean, weighted by
samples, as a step. Running statistics are averaged as they are: momentum could carry a variance below zero.
"""

from dataclasses import replace
from math import cos, pi
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace as changed

from fedge_core.codings import Coding, Exact, Statistic, weight_codings
from fedge_core.errors import JobError
from fedge_core.job import Job
from fedge_core.learner import CLIPPED, Proposal, Tally
from fedge_core.plan import GLOBAL, Upload
from fedge_learning import private_step
from fedge_learning.choice import methods_of
from fedge_learning.method import Hooks, Method
from fedge_learning.methods.fedavgm import momentum_of
from fedge_learning.network import Network
from fedge_learning.periods import steps_by_period
from fedge_learning.routine import Routine
from fedge_learning.step import trained


def device(network: Network, job: Job, parts: int = 1) -> Routine:
    """On a small board, `parts` of the job's batches stand for one batch of the other devices."""
    methods = methods_of(job)
    named = {method.name: method.device(network, job, settings) for method, settings in methods if method.device}
    hooks = list(named.values())
    for name, each in named.items():
        if each.augment and job.model.backbone:
            raise JobError(f'training.method "{name}" changes images, and model.backbone leaves only features')
    before, after = sum((each.before for each in hooks), Routine()), sum((each.after for each in hooks), Routine())
    if job.privacy.per_device:
        _require_bounded(methods, named)
    if not all(method.steps for method, _ in methods):
        return before + after
    if not network.trained:
        raise JobError('the model has no parameter to train; unfreeze some, or set training.method = "ridge"')
    sizes = {name: weight.numel() for name, weight in trained(network, hooks).items() if name.startswith(GLOBAL)}
    up, down = weight_codings(job, sum(sizes.values()))
    statistics = {name: _statistic_coding(name, network, job) for name in network.statistics}
    exchange = Routine(
        uploads=(
            *(Upload(name, up, "mean", "update", "train") for name in sizes),
            *(Upload(name, coding, "mean", "aggregate", "train") for name, coding in statistics.items()),
        ),
        downlink=dict.fromkeys(sizes, down) | statistics,
    )
    if job.privacy.clips:
        exchange += Routine(tensors={CLIPPED: torch.zeros(1)}).sending([CLIPPED])
    if job.privacy.per_sample:
        return before + private_step.steps(network, job, hooks) + exchange + after
    routine = before + steps_by_period(network, job, hooks, parts) + exchange + after
    if job.privacy.per_device:  # every device counts the same, and the coordinator divides by a number fixed beforehand
        return replace(routine, uploads=tuple(changed(upload, reduce="sum") for upload in routine.uploads))
    return routine


def _require_bounded(methods: list[tuple[Method[Any], Any]], hooks: dict[str, Hooks]) -> None:
    refusal = 'training.method "{}" cannot go with privacy.epsilon: {}'
    for name, each in hooks.items():
        for upload in *each.before.uploads, *each.after.uploads:
            if (upload.reduce, upload.privacy) != ("mean", "update") or not upload.tensor.startswith(GLOBAL):
                raise JobError(refusal.format(name, "it shares statistics, and the noise covers only weights"))
    for method, _ in methods:
        if method.weigh:
            raise JobError(refusal.format(method.name, "it weighs domains, and the noise needs all devices alike"))


def server(job: Job, tally: Tally) -> Proposal:
    momentum = momentum_of(job, tally)
    changes, memory = {}, {}
    for upload in tally.uploads:
        if upload.tensor.startswith(GLOBAL) and upload.reduce == "mean":
            change = tally.totals[upload.tensor]
            if upload.privacy == "update":
                if momentum:
                    change = memory[upload.tensor] = np.float32(momentum) * tally.memory.get(upload.tensor, 0) + change
                change = (job.training.server_lr or 1) * change
            changes[upload.tensor] = change
    proposal = Proposal(changes=changes, memory=memory)
    for method, settings in methods_of(job):
        proposal = method.server(job, settings, tally, proposal) if method.server else proposal
    return proposal


def hyper(job: Job, round: int) -> dict[str, float]:
    training = job.training
    lr = training.lr or 0.0
    if training.lr_decay == "cosine":
        lr *= (1 + cos(pi * (round - 1) / max(training.rounds, 1))) / 2
    given = {"momentum": training.momentum, "weight_decay": training.weight_decay, "clip": training.clip}
    values = {"lr": lr} | {name: value for name, value in given.items() if value}
    for method, settings in methods_of(job):
        values |= method.hyper(job, settings, round) if method.hyper else {}
    return values


def _statistic_coding(name: str, network: Network, job: Job) -> Coding:
    variance = name.replace("running_mean", "running_var")
    paired = variance.endswith("running_var") and variance in network.statistics
    return Statistic(variance) if paired and job.wire.compression != "none" else Exact()
