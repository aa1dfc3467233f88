"""The whole job in one process, through Flower's own FedAvgM: python accuracy.py LR SERVER_MOMENTUM

Prints the last model's scores as JSON.
"""

import json
import sys

import job
import numpy as np
import task
import torch
from flwr.common import Code, FitRes, Status, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server.strategy import FedAvgM
from job import FOLDER, JOB


def trained(lr: float, momentum: float) -> task.Weights:
    parameters = ndarrays_to_parameters(list(job.starting_weights().values()))
    strategy = FedAvgM(initial_parameters=parameters, server_momentum=momentum)
    for round, cohort in enumerate(JOB["cohorts"], 1):
        results = []
        for name in cohort:
            weights, samples = task.train(name, parameters_to_ndarrays(parameters), round, job.learning_rate(round, lr))
            results.append((None, FitRes(Status(Code.OK, ""), ndarrays_to_parameters(weights), samples, {})))
        parameters, _ = strategy.aggregate_fit(round, results, [])
    return parameters_to_ndarrays(parameters)


def accuracy(weights: task.Weights, names: list[str], split: str) -> float:
    tensors, data = list(map(torch.tensor, weights)), [task.samples(name, split) for name in names]
    return torch.cat([task.scores(tensors, x).argmax(1) == y for x, y in data]).double().mean().item()


def check_model() -> None:
    probe = np.load(FOLDER / "probe.npz")
    found = task.scores(list(map(torch.tensor, job.starting_weights().values())), torch.tensor(probe["x"]))
    np.testing.assert_allclose(found.numpy(), probe["scores"], atol=1e-4, err_msg="task.scores is not fedge's model")


if __name__ == "__main__":
    check_model()
    weights = trained(*map(float, sys.argv[1:]))
    validation, holdout = accuracy(weights, JOB["trainers"], "validation"), accuracy(weights, JOB["holdout"], "all")
    print(json.dumps({"validation": validation, "holdout": holdout}))
