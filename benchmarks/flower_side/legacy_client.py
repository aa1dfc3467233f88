"""Devices on Flower's legacy gRPC path: python legacy_client.py ADDRESS NAME...

Each is a process with its own connection. They are forked so that they share torch's memory.
"""

import os
import sys

import task
from flwr.client import NumPyClient, start_client


class Device(NumPyClient):
    def __init__(self, name: str) -> None:
        self.name = name

    def get_properties(self, config):
        return {"name": self.name}

    def fit(self, parameters, config):
        return *task.train(self.name, parameters, config["round"], config["lr"]), {}


if __name__ == "__main__":
    address, first, *others = sys.argv[1:]
    name = next((other for other in others if os.fork() == 0), first)
    start_client(server_address=address, client=Device(name).to_client(), insecure=True)
