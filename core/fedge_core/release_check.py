"""What a board lets a release contain. It is `graph_check` with what an exported model needs beside a training step:
any batch size, metadata, quantization, recurrent layers, and a loop over the batch. Tensors in other files, random
numbers, open-ended loops, functions and custom operators stay out.
"""

from fedge_core.errors import PeerError
from fedge_core.graph_check import OPERATORS
from fedge_core.onnx_fields import (
    BYTES,
    DOMAIN,
    FIXED32,
    NUMBER,
    TEXT,
    VARINT,
    Field,
    check_model,
    message,
    operator_among,
)

INFERENCE = OPERATORS | frozenset(
    """
    BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor CastLike Col2Im Compress ConcatFromSequence Constant
    ConstantOfShape ConvInteger DFT Det DynamicQuantizeLinear EyeLike Gelu GridSample GroupNormalization HannWindow
    Hardmax If LRN LpNormalization LpPool MatMulInteger MaxUnpool Mean Mish NonZero OneHot QLinearConv QLinearMatMul
    Range ReduceLogSum ReverseSequence RoiAlign STFT Scan SequenceAt SequenceConstruct Shrink Size SplitToSequence
    ThresholdedRelu
    """.split()  # noqa: SIM905
)

DEEPEST = 8  # graphs within graphs. Python's own limit is no guard: meeting it inside protobuf corrupts memory


def check_release(model: bytes) -> None:
    """Raise PeerError unless `model` is an ONNX model made only of what is allowed."""
    check_model(model, _MODEL)


def _check_location(location: int) -> None:
    if location:
        raise PeerError("the graph reads a tensor from another file, which is not allowed")


def _refuse_body(_: bytes) -> None:
    raise PeerError("the graph is nested too deeply")


_NUMBERS: Field = ((VARINT, FIXED32, BYTES), None)  # one by one, or packed
# dims, data_type and the typed lists of values; name, raw_data, doc_string, data_location
_TENSOR = message(
    "tensor",
    dict.fromkeys((1, 2, 4, 5, 7, 10, 11), _NUMBERS)
    | dict.fromkeys((8, 9, 12), TEXT)
    | {14: ((VARINT,), _check_location)},
)


def _graph(depth: int) -> Field:
    body: Field = _graph(depth + 1) if depth < DEEPEST else ((BYTES,), _refuse_body)
    # name, s, strings, doc_string; f, i, floats, ints, type; t; g
    attribute = dict.fromkeys((1, 4, 9, 13), TEXT) | dict.fromkeys((2, 3, 7, 8, 20), _NUMBERS) | {5: _TENSOR, 6: body}
    # input, output, name, doc_string, metadata_props; op_type; attribute; domain
    node = dict.fromkeys((1, 2, 3, 6, 9), TEXT)
    node |= {4: operator_among(INFERENCE), 5: message("attribute", attribute), 7: DOMAIN}
    # node; initializer; name, doc_string, input, output, value_info, metadata_props
    return message("graph", {1: message("node", node, 4), 5: _TENSOR} | dict.fromkeys((2, 10, 11, 12, 13, 16), TEXT))


# ir_version, model_version; graph; producer_name, producer_version, domain, doc_string, opset_import, metadata_props
_MODEL = {1: NUMBER, 5: NUMBER, 7: _graph(0)} | dict.fromkeys((2, 3, 4, 6, 8, 14), TEXT)
