import subprocess
import sys

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper

from fedge_core.errors import PeerError
from fedge_core.graph_check import OPERATORS, check_graph


def plain_model():
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [2, 2]) for name in "xy")
    nodes = [helper.make_node("Gemm", ["x", "w"], ["y"], transB=1, alpha=0.5)]
    graph = helper.make_graph(nodes, "g", [x], [y], [numpy_helper.from_array(np.eye(2, dtype=np.float32), "w")])
    return onnx.ModelProto(ir_version=8, graph=graph, opset_import=[helper.make_opsetid("", 17)])


def test_a_plain_graph_passes():
    check_graph(plain_model().SerializeToString())


def test_every_allowed_operator_is_standard_deterministic_and_without_subgraphs():
    for operator in OPERATORS:
        attributes = onnx.defs.get_schema(operator, 17).attributes
        assert "seed" not in attributes
        assert all(attribute.type != onnx.defs.OpSchema.AttrType.GRAPH for attribute in attributes.values())


@pytest.mark.parametrize("operator", ["Loop", "If", "Scan", "RandomNormalLike", "Dropout", "Bernoulli", "gemm", ""])
def test_another_operator_is_refused_by_name(operator):
    model = plain_model()
    model.graph.node.add(op_type=operator)
    with pytest.raises(PeerError, match=f"operator '{operator}'"):
        check_graph(model.SerializeToString())


CHANGES = {
    "node_domain": lambda model: setattr(model.graph.node[0], "domain", "com.microsoft"),
    "imported_domain": lambda model: model.opset_import.add(domain="ai.onnx.ml", version=3),
    "no_operator": lambda model: model.graph.node.add(),
    "function": lambda model: model.functions.add(name="Gemm"),
    "training_graph": lambda model: model.training_info.add(),
    "metadata": lambda model: model.metadata_props.add(key="ort_config", value="{}"),
    "subgraph": lambda model: model.graph.node[0].attribute.append(helper.make_attribute("body", plain_model().graph)),
    "tensor_attribute": lambda model: model.graph.node[0].attribute.add(name="value", t=TensorProto()),
    "sparse_tensor": lambda model: model.graph.sparse_initializer.add(),
    "external_data": lambda model: model.graph.initializer[0].external_data.add(key="location", value="weights.bin"),
    "external_location": lambda model: setattr(model.graph.initializer[0], "data_location", TensorProto.EXTERNAL),
    "open_shape": lambda model: model.graph.input[0].type.tensor_type.shape.dim.add(dim_param="batch"),
    "unknown_shape": lambda model: model.graph.input[0].type.tensor_type.ClearField("shape"),
    "sequence_input": lambda model: model.graph.input[0].type.sequence_type.SetInParent(),
    "unknown_field": lambda model: model.graph.node[0].MergeFromString(b"\xf8\x07\x01"),
    "no_graph": lambda model: model.ClearField("graph"),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES.keys())
def test_any_other_part_of_onnx_is_refused(change):
    model = plain_model()
    change(model)
    with pytest.raises(PeerError):
        check_graph(model.SerializeToString())


def test_a_second_graph_that_protobuf_would_merge_in_is_checked_too():
    addition = onnx.ModelProto(graph=onnx.GraphProto(node=[onnx.NodeProto(op_type="Loop")]))
    with pytest.raises(PeerError, match="Loop"):
        check_graph(plain_model().SerializeToString() + addition.SerializeToString())


def test_bytes_that_the_runtime_would_read_as_its_own_format_are_refused():
    prefix = onnx.ModelProto(graph=onnx.GraphProto(name="ORTM")).SerializeToString()
    with pytest.raises(PeerError, match="not in ONNX format"):
        check_graph(prefix + plain_model().SerializeToString())


def test_a_graph_cut_short_anywhere_is_refused():
    content = plain_model().SerializeToString()
    for length in range(len(content)):
        with pytest.raises(PeerError):
            check_graph(content[:length])


@given(st.integers(0, plain_model().ByteSize() - 1), st.binary(min_size=1, max_size=4))
def test_a_damaged_graph_passes_only_if_onnx_sees_nothing_forbidden_in_it(place, damage):
    content = bytearray(plain_model().SerializeToString())
    content[place : place + len(damage)] = damage
    try:
        check_graph(bytes(content))
    except PeerError:
        return
    graph = onnx.load_from_string(bytes(content)).graph
    assert all(node.op_type in OPERATORS and not node.domain for node in graph.node)
    assert not any(tensor.external_data for tensor in graph.initializer)


def test_the_check_needs_neither_onnx_nor_torch():
    script = "import sys, fedge_core.graph_check; sys.exit(bool({'onnx', 'torch'} & set(sys.modules)))"
    subprocess.run([sys.executable, "-c", script], check=True)
