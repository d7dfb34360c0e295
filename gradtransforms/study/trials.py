"""Tables of hyperparameters, one row for each trial."""

import collections
import dataclasses
import math
from collections.abc import Hashable, Iterable, Mapping, Sized
from typing import Any

import numpy as np

from gradtransforms.execution import resource_limits
from gradtransforms.study.formatting import from_json_value, to_json_value
from gradtransforms.training.hyperparams import (
    ABSENT,
    Columns,
    get_row,
    make_hash_key,
    to_numeric_column,
    to_python_scalar,
)

MAX_RUNS = 1_000_000


def grid(**axes: Any) -> Columns:
    """Every combination of the axes' values, as a dict of columns. The last axis varies fastest.

    >>> trials = gt.grid(learning_rate=[0.1, 0.2], nesterov=[False, True])
    >>> trials["learning_rate"].tolist(), trials["nesterov"].tolist()
    ([0.1, 0.1, 0.2, 0.2], [False, True, False, True])
    """
    axes = {name: _to_sequence(axis) for name, axis in axes.items()}
    lengths = [len(axis) for axis in axes.values()]
    point_count = math.prod(lengths)
    description = f"A grid of {point_count:,} points"
    resource_limits.check_available_memory(16 * point_count * len(axes), description)
    return {
        name: np.tile(
            np.repeat(make_column(name, axis), math.prod(lengths[i + 1 :])), math.prod(lengths[:i])
        )
        for i, (name, axis) in enumerate(axes.items())
    }


def _is_scalar(value: Any) -> bool:
    is_iterable = isinstance(value, Iterable) and not isinstance(value, str | Mapping)
    return not is_iterable or getattr(value, "ndim", 1) == 0


def _to_sequence(axis: Any) -> Any:
    return [axis] if _is_scalar(axis) else axis if isinstance(axis, Sized) else list(axis)


def make_column(name: str, values: Any) -> np.ndarray:
    """Return one hyperparameter's values as an array of floats, integers, booleans or objects."""
    if _is_scalar(values):
        raise TypeError(f"The column `{name}` must hold one value per trial, but is {values!r}.")
    if getattr(values, "ndim", 1) > 1:
        raise ValueError(f"The column `{name}` must have one axis, but has shape {values.shape}.")
    is_numeric = isinstance(values, np.ndarray) and values.dtype.kind in "fi" and values.size
    if is_numeric and not np.ma.isMaskedArray(values) and not np.isnan(values).any():
        return values.astype(float if values.dtype.kind == "f" else int)
    items = np.asarray(values).tolist() if hasattr(values, "dtype") else values
    items = [x if type(x) is float else to_python_scalar(x) for x in items]
    if not items:
        raise ValueError(f"The column `{name}` is empty.")
    types = set(map(type, items))
    if float in types and any(x != x for x in items if type(x) is float):
        raise ValueError(f"The column `{name}` holds NaN. In pandas, None needs dtype=object.")
    if types in ({int}, {float}, {bool}):
        return np.array(items)
    return _make_object_array(items)


class SingleTrial(dict[str, Any]):
    """One trial's hyperparameters. As `trials`, a tuple in it is one value and not a column."""


def _check_run_count(trial_count: int, seed_count: int) -> None:
    if trial_count * seed_count > MAX_RUNS:
        raise ValueError(
            f"A sweep has at most {MAX_RUNS:,} runs, but this one has {trial_count:,} trials with "
            f"seeds={seed_count:,}. Sample fewer trials, or split them among several sweeps."
        )


def _parse_table(trials: Any, seed_count: int) -> tuple[Columns, int]:
    """Return the columns and the trial count, from any format that `sweep` accepts."""
    for values in trials.values() if isinstance(trials, Mapping) else [trials]:
        if isinstance(values, Sized) and not _is_scalar(values):
            _check_run_count(len(values), seed_count)
    if isinstance(trials, Mapping):
        values = trials.values()
        is_single_trial = any(map(_is_scalar, values)) and all(
            _is_scalar(x) or type(x) is tuple for x in values
        )
        trials = [trials] if is_single_trial or isinstance(trials, SingleTrial) else trials
    if isinstance(trials, list | tuple) and trials and all(isinstance(x, Mapping) for x in trials):
        names = dict.fromkeys(name for row in trials for name in row)
        return {k: make_column(k, [x.get(k, ABSENT) for x in trials]) for k in names}, len(trials)
    if not hasattr(trials, "items"):
        raise TypeError(
            "trials must be a dict of columns such as grid(...), a list of dicts, or one dict of "
            f"hyperparameters, not {trials!r:.80}."
        )
    columns = {name: make_column(name, values) for name, values in trials.items()}
    lengths = {name: len(values) for name, values in columns.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"The columns of trials differ in length: {lengths}.")
    return columns, max(lengths.values(), default=1)


@dataclasses.dataclass(frozen=True)
class Trials:
    algorithms: np.ndarray
    """Each trial's optimizer or algorithm, by name."""
    columns: Columns

    @classmethod
    def from_user_input(
        cls, algorithms: Iterable[str], trials: Any, seed_count: int = 1
    ) -> "Trials":
        """Read one table for all these optimizers, or a dict of tables by their names."""
        names = list(algorithms)
        is_mapping = isinstance(trials, Mapping) and not isinstance(trials, SingleTrial)
        if is_mapping and any(_is_table(x, name in names) for name, x in trials.items()):
            if unknown := [name for name in trials if name not in names]:
                raise ValueError(f"There are trials for {unknown} but the names are {names}.")
            tables = {k: _parse_table(trials[k], seed_count) for k in names if k in trials}
        else:
            table = _parse_table({} if trials is None else trials, seed_count)
            tables = dict.fromkeys(names, table)
        _check_run_count(sum(count for _, count in tables.values()), seed_count)
        parts = [
            cls(np.full(count, name, object), columns) for name, (columns, count) in tables.items()
        ]
        if any("steps" in part.columns for part in parts):
            raise ValueError(
                "A column cannot be called `steps`: all trials train for the sweep's own `steps`. "
                "To compare lengths, make one sweep for each. A function that names "
                "`steps` is given the sweep's."
            )
        return cls.concatenate(parts)

    @classmethod
    def concatenate(cls, parts: list["Trials"]) -> "Trials":
        columns = {}
        for name in dict.fromkeys(name for part in parts for name in part.columns):
            arrays = [x.columns.get(name, np.full(len(x), ABSENT)) for x in parts if len(x)]
            is_one_dtype = len({piece.dtype for piece in arrays}) == 1
            columns[name] = np.concatenate(arrays, dtype=None if is_one_dtype else object)
        return cls(np.concatenate([part.algorithms for part in parts]), columns)

    def __len__(self) -> int:
        return len(self.algorithms)

    def __getitem__(self, trials: Any) -> "Trials":
        return Trials(self.algorithms[trials], {k: x[trials] for k, x in self.columns.items()})

    def get_hyperparams(self, trial: int | np.integer) -> dict[str, Any]:
        return get_row(self.columns, int(trial))

    def group_by_algorithm(self) -> dict[str, np.ndarray]:
        return {k: np.flatnonzero(self.algorithms == k) for k in dict.fromkeys(self.algorithms)}

    def get_used_columns(self) -> Columns:
        """Return the columns that these trials use, with numeric dtypes where possible."""
        used = {k: x for k, x in self.columns.items() if x.dtype != object or _has_any_value(x)}
        return {k: make_column(k, x.tolist()) if x.dtype == object else x for k, x in used.items()}

    def get_display_columns(self) -> Columns:
        """Return the columns, with None for an absent value, and mixed numbers as floats."""
        return {
            name: x
            if x.dtype != object
            else to_numeric_column(_make_object_array([None if v is ABSENT else v for v in x]))
            for name, x in self.columns.items()
        }

    def list_keys(self, stored: bool) -> list[Hashable]:
        """Return each trial's identity. If `stored`, objects compare by name, as on disk."""

        def make_key(value: Any) -> Any:
            if type(value) in (int, float):  # rounded, so that 0.1 + 0.2 matches 0.3
                number = float(f"{value:.12g}") if type(value) is float else value
                return number if stored else (type(value), number)
            return make_hash_key(from_json_value(to_json_value(value)) if stored else value)

        pairs = [
            [None if x is ABSENT else (name, make_key(x)) for x in self.columns[name].tolist()]
            for name in sorted(self.columns)
        ]
        return [tuple(filter(None, parts)) for parts in zip(self.algorithms, *pairs)]

    def to_json(self) -> dict[str, Any]:
        columns = {}
        for name, x in self.columns.items():
            values = x.tolist()
            if x.dtype == object:
                values = [{} if value is ABSENT else to_json_value(value) for value in values]
            columns[name] = values
        return {"optimizers": self.algorithms.tolist(), "columns": columns}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Trials":
        columns = {
            name: make_column(name, [ABSENT if x == {} else from_json_value(x) for x in values])
            for name, values in stored["columns"].items()
        }
        return cls(np.array(stored["optimizers"], object), columns)


def disambiguate_keys(keys: Iterable[Hashable]) -> list[Hashable]:
    """Pair each key with the number of its earlier occurrences."""
    counts: collections.Counter[Hashable] = collections.Counter()
    unique_keys: list[Hashable] = []
    for key in keys:
        unique_keys.append((key, counts[key]))
        counts[key] += 1
    return unique_keys


def _is_table(value: Any, is_algorithm_name: bool) -> bool:
    if isinstance(value, list) and value and is_algorithm_name:
        return isinstance(value[0], Mapping)
    return isinstance(value, Mapping) or hasattr(value, "columns")


def _has_any_value(values: np.ndarray) -> bool:
    return any(value is not ABSENT for value in values)


def _make_object_array(values: list[Any]) -> np.ndarray:
    return np.fromiter(values, object, len(values))
