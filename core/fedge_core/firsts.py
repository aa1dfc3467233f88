"""Copies of the model as a run began, which a method may declare among its own tensors."""

from collections.abc import Mapping
from typing import TypeVar

T = TypeVar("T")

SHARED = "shared/"
FIRST = SHARED + "first/"  # shared/first/model/NAME


def with_firsts(values: Mapping[str, T]) -> dict[str, T]:
    """A run's starting values, in which each copy equals its original."""
    return {name: values[name.removeprefix(FIRST)] for name in values}
