"""Walks an ONNX file's protobuf fields, and refuses every one that is not listed.

It has no schema, as a board has no `onnx` package. `graph_check.py` and `release_check.py` list what they allow, by the
field numbers of onnx.proto.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from fedge_core.errors import PeerError

VARINT, BYTES, FIXED32 = 0, 2, 5

# For each allowed field: its wire types, and what checks its content.
Field = tuple[tuple[int, ...], Callable[[Any], None] | None]
NUMBER: Field = ((VARINT,), None)
FLOAT: Field = ((FIXED32,), None)
TEXT: Field = ((BYTES,), None)


def check_model(model: bytes, allowed: Mapping[int, Field]) -> None:
    """Raise PeerError unless `model` is an ONNX model with a graph and an operator set, and only these fields."""
    # ONNX Runtime would read these bytes as its own format, which this check cannot see into.
    if model[4:8] == b"ORTM":
        raise PeerError("the graph is not in ONNX format")
    _walk("model", allowed, {7, 8}, model)


def operator_among(operators: Collection[str]) -> Field:
    def check(name: bytes) -> None:
        if (operator := name.decode(errors="replace")) not in operators:
            raise PeerError(f"the graph uses the operator {operator[:40]!r}, which is not allowed")

    return (BYTES,), check


def message(kind: str, allowed: Mapping[int, Field], *required: int) -> Field:
    return (BYTES,), lambda content: _walk(kind, allowed, set(required), content)


def _walk(kind: str, allowed: Mapping[int, Field], required: set[int], content: bytes) -> None:
    try:
        fields = UnknownFieldSet(Empty.FromString(content))
    except DecodeError:
        raise PeerError(f"the graph is damaged: its {kind} cannot be read") from None
    missing = set(required)
    for field in fields:
        wire_types, check = allowed.get(field.field_number, ((), None))
        if field.wire_type not in wire_types:
            raise PeerError(f"the graph uses a part of ONNX that is not allowed ({kind}, field {field.field_number})")
        if check:
            check(field.data)
        missing.discard(field.field_number)
    if missing:
        raise PeerError(f"the graph is incomplete ({kind}, field {min(missing)})")


def _check_domain(name: bytes) -> None:
    if name:
        raise PeerError(
            f"the graph uses the operator domain {name[:40].decode(errors='replace')!r}, which is not allowed"
        )


DOMAIN: Field = ((BYTES,), _check_domain)
