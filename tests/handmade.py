"""Exported files written by hand, whose answers show what they were asked; and a sensor's blocks to ask them about."""

import numpy as np
from msgspec import json
from onnx import TensorProto, helper, numpy_helper

from fedge_agent.sensing.blocks import Block, Signal
from fedge_agent.sensing.clock import uptime
from fedge_core.job import Data

RAMP = Data(task="regression", channels=("x", "y"), window=8, stride=4)


def write_model(path, spec=RAMP, *, add=0.0, batch=None, known=None):
    """A regression answers its input's first value, plus `add`. A classifier's scores are its first values.

    With `known` there is a novelty: the first value's size over that.
    """
    kind, width = TensorProto.FLOAT, len(spec.classes) or 1
    answer = "probabilities" if spec.classes else "value"
    constants = {"zero": [0], "one": [1], "width": [width], "add": np.float32(add), "known": np.float32(known or 1)}
    nodes = [
        helper.make_node("Flatten", ["x"], ["flat"]),
        helper.make_node("Slice", ["flat", "zero", "width", "one"], ["first"]),
        helper.make_node("Add", ["first", "add"], ["scores"]),
        helper.make_node("Softmax" if spec.classes else "Identity", ["scores"], [answer]),
        helper.make_node("Slice", ["flat", "zero", "one", "one"], ["lead"]),
        helper.make_node("ReduceL1", ["lead", "one"], ["size"], keepdims=0),
        helper.make_node("Div", ["size", "known"], ["novelty"]),
    ]
    outputs = [helper.make_tensor_value_info(name, kind, None) for name in (answer, "novelty")[: 1 + bool(known)]]
    given = helper.make_tensor_value_info("x", kind, [batch or "batch", *spec.sample_shape])
    tensors = [numpy_helper.from_array(np.array(value), name) for name, value in constants.items()]
    graph = helper.make_graph(nodes, "handmade", [given], outputs, tensors)
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 18)])
    helper.set_model_props(model, {"fedge.data": json.encode(spec).decode()})
    path.write_bytes(model.SerializeToString())
    return path


def ramp(first, count, *, follows=True, channels=("x", "y"), rate=None, label="", seconds=0.0):
    """Each sample is its own number, and minus that."""
    values, now = np.float32(np.arange(first, first + count)[:, None] * [1, -1]), uptime()
    return Block(json.encode(Signal(2, channels, rate)), values.tobytes(), count, now - seconds, now, follows, label)
