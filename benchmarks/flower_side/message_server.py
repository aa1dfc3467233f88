"""The server on Flower's Message API, with every device in every round and no evaluation."""

import job
from flwr.app import ArrayRecord, Context
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvgM

COHORTS = job.cohorts()

app = ServerApp()


class Strategy(FedAvgM):
    def configure_train(self, server_round, arrays, config, grid):
        config["lr"] = job.learning_rate(server_round)
        return super().configure_train(server_round, arrays, config, grid)

    def aggregate_train(self, server_round, replies):
        aggregated = super().aggregate_train(server_round, replies)
        job.end_round(sum(not reply.has_error() for reply in replies), COHORTS[server_round - 1])
        return aggregated


@app.main()
def main(grid: Grid, context: Context) -> None:
    everyone = {"min_train_nodes": len(COHORTS[0]), "min_available_nodes": len(COHORTS[0])}
    strategy = Strategy(fraction_evaluate=0, server_momentum=job.JOB["server_momentum"], **everyone)
    strategy.start(grid, ArrayRecord(list(job.starting_weights().values())), len(COHORTS))
