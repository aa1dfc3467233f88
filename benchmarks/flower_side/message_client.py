"""A device on Flower's Message API."""

import task
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

app = ClientApp()


@app.train()
def train(message: Message, context: Context) -> Message:
    given, config = message.content["arrays"].to_numpy_ndarrays(), message.content["config"]
    weights, samples = task.train(context.node_config["name"], given, config["server-round"], config["lr"])
    content = RecordDict({"arrays": ArrayRecord(weights), "metrics": MetricRecord({"num-examples": samples})})
    return Message(content, reply_to=message)
