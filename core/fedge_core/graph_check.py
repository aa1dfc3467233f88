"""What an agent lets a graph contain: a fixed list of operators on tensors, and nothing else.

ONNX can also express loops, random numbers, custom operators and tensors read from local files.
"""

from fedge_core.onnx_fields import DOMAIN, FLOAT, NUMBER, TEXT, check_model, message, operator_among

# Those from AveragePool on are only in graphs from torch's exporter: a backbone's, and those that calibrate int8.
OPERATORS = frozenset(
    """
    Abs Acos Acosh Add And ArgMax ArgMin Asin Asinh Atan Atanh BatchNormalization Cast Ceil Clip Concat Cos Cosh CumSum
    Div Equal Erf Exp Expand Floor Gather GatherElements Gemm Greater GreaterOrEqual HardSigmoid Identity
    LayerNormalization LeakyRelu Less LessOrEqual Log LogSoftmax MatMul Max Min Mod Mul Neg Not Or Pow Reciprocal
    ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum Relu Reshape Round ScatterElements Sigmoid Sign Sin Sinh
    Slice Softmax Split Sqrt Sub Tan Tanh TopK Transpose Where Xor
    AveragePool Celu Conv ConvTranspose DepthToSpace DequantizeLinear Einsum Elu Flatten GRU GatherND GlobalAveragePool
    GlobalMaxPool HardSwish InstanceNormalization IsInf IsNaN LSTM MaxPool Pad PRelu QuantizeLinear RNN ReduceL1
    ReduceL2 ReduceLogSumExp ReduceSumSquare Resize ScatterND Selu Shape Softplus Softsign SpaceToDepth Squeeze Sum Tile
    Trilu Unsqueeze
    """.split()  # noqa: SIM905
)


def check_graph(model: bytes) -> None:
    """Raise PeerError unless `model` is an ONNX model made only of what is allowed."""
    check_model(model, _MODEL)


# dims, data_type, name, raw_data
_TENSOR = message("tensor", {1: NUMBER, 2: NUMBER, 8: TEXT, 9: TEXT})
# name, f, i, s, ints, strings, type
_ATTRIBUTE = message("attribute", {1: TEXT, 2: FLOAT, 3: NUMBER, 4: TEXT, 8: NUMBER, 9: TEXT, 20: NUMBER})
# input, output, name, op_type, attribute, domain
_NODE = message("node", {1: TEXT, 2: TEXT, 3: TEXT, 4: operator_among(OPERATORS), 5: _ATTRIBUTE, 7: DOMAIN}, 4)
# dim: dim_value
_SHAPE = message("shape", {1: message("dimension", {1: NUMBER}, 1)})
# name, type: tensor_type: (elem_type, shape)
_DECLARATION = message(
    "input or output",
    {1: TEXT, 2: message("type", {1: message("tensor type", {1: NUMBER, 2: _SHAPE}, 1, 2)}, 1)},
    1,
    2,
)
# node, name, initializer, input, output
_GRAPH = message("graph", {1: _NODE, 2: TEXT, 5: _TENSOR, 11: _DECLARATION, 12: _DECLARATION})
# ir_version, graph, opset_import: (domain, version)
_MODEL = {1: NUMBER, 7: _GRAPH, 8: message("operator set", {1: DOMAIN, 2: NUMBER})}
