"""Columns of hyperparameter values, with one row for each trial."""

from collections.abc import Collection, Mapping
from typing import Any

import jax
import numpy as np

type Hyperparams = dict[str, Any]
type Columns = dict[str, np.ndarray]


class _Absent:
    def __reduce__(self) -> str:
        return "ABSENT"


ABSENT = _Absent()
"""In a column, marks a trial that lacks this hyperparameter."""


def to_python_scalar(value: Any) -> Any:
    is_array = isinstance(value, np.generic | np.ndarray | jax.Array)
    return value.item() if is_array and not value.ndim else value


def to_numeric_column(column: np.ndarray) -> np.ndarray:
    """Return a column that mixes integers and floats as floats, and any other as it is."""
    is_mixed = column.dtype == object and set(map(type, column)) == {int, float}
    return column.astype(float) if is_mixed else column


def get_row(columns: Columns, index: int) -> Hyperparams:
    values = {name: to_python_scalar(column[index]) for name, column in columns.items()}
    return {name: value for name, value in values.items() if value is not ABSENT}


def select_names[T](values: Mapping[str, T], names: Collection[str]) -> dict[str, T]:
    return {name: value for name, value in values.items() if name in names}


def make_hash_key(value: Any) -> Any:
    """Return equal keys for indistinguishable values. Checkpoints store a hash of its `repr`."""
    if isinstance(value, tuple | list):
        return type(value), *map(make_hash_key, value)
    if isinstance(value, Mapping):
        return type(value), *map(make_hash_key, value.items())
    try:
        hash(value)
    except TypeError:
        return id(value)
    return type(value), value
