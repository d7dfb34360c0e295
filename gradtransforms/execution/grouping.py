"""Splits trials into groups that share a program, so that each hyperparameter acts as its value.

A number is traced where that changes nothing. Every other value is static, at the cost of one
program for each.
"""

import dataclasses
from collections.abc import Collection, Hashable
from typing import Any, Self

import jax
import numpy as np

from gradtransforms.data.arrays import compute_checksum
from gradtransforms.execution.backends import Backend
from gradtransforms.execution.traced_algorithm import TracedAlgorithm
from gradtransforms.tracing.equivalence import are_equivalent
from gradtransforms.tracing.jaxpr_analysis import INDEX, TracedFunction
from gradtransforms.tracing.staging import read_ref
from gradtransforms.training.binding import bind_algorithm
from gradtransforms.training.context import AlgorithmContext
from gradtransforms.training.hyperparams import (
    Columns,
    Hyperparams,
    get_row,
    make_hash_key,
    select_names,
    to_numeric_column,
)

MAX_STATIC_GROUPS = 256
_MAX_EXACT_INTEGER = 2**24


@dataclasses.dataclass(frozen=True)
class Group:
    rows: np.ndarray
    static: Hyperparams
    traced: Columns

    def select_trial(self, index: int = 0, traced_names: Collection[str] | None = None) -> "Group":
        """Return one trial alone. If `traced_names` is given, the other names are static."""
        traced = {name: column[[index]] for name, column in self.traced.items()}
        static_names = () if traced_names is None else traced.keys() - set(traced_names)
        static = self.static | select_names(get_row(traced, 0), static_names)
        return Group(self.rows[[index]], static, select_names(traced, traced.keys() - static))

    @property
    def trace_key(self) -> Hashable:
        """Equal for groups that have the same trace."""
        return make_hash_key((self.static, {name: x.dtype for name, x in self.traced.items()}))


@dataclasses.dataclass(frozen=True)
class TraceSnapshot:
    """What a group's functions computed when they were first traced."""

    group: Group
    traces: list[TracedFunction]
    host_checksum: int
    """Of the NumPy arrays and Refs that they close over, which can be changed in place."""

    @classmethod
    def from_algorithm(cls, group: Group, algorithm: TracedAlgorithm) -> Self:
        constants = [x for traced in algorithm.traces for x in traced.constants]
        mutable = [read_ref(x) for x in constants if not isinstance(x, jax.Array)]
        return cls(group.select_trial(), algorithm.traces, compute_checksum(mutable))

    def matches_algorithm(self, algorithm: TracedAlgorithm) -> bool:
        other = self.from_algorithm(self.group, algorithm)
        is_same_code = all(map(TracedFunction.matches_trace, self.traces, other.traces))
        return is_same_code and self.host_checksum == other.host_checksum

    def overlaps_group(self, group: Group) -> bool:
        """Whether a trial could belong to both groups."""
        first, second = self.group.static, group.static
        return all(
            make_hash_key(first[x]) == make_hash_key(second[x]) for x in first.keys() & second
        )


def _get_traced_dtype(column: np.ndarray) -> np.dtype:
    return jax.dtypes.canonicalize_dtype(int if column.dtype.kind == "i" else float)


def _find_traceable_values(column: np.ndarray) -> np.ndarray:
    """Return which values keep their meaning in JAX's dtype, as 0.99999999 does not."""
    if column.dtype.kind == "i":
        return abs(column) <= _MAX_EXACT_INTEGER
    if column.dtype.kind == "f":
        is_float, values = np.ones(len(column), bool), column
    else:
        is_float = np.array([type(x) is float for x in column.tolist()])
        values = np.where(is_float, column, 0).astype(float)
    with np.errstate(all="ignore"):
        rounded = values.astype(_get_traced_dtype(values)).astype(float)
        rounded[abs(rounded) < np.finfo(_get_traced_dtype(values)).tiny] = 0
        is_close = abs(rounded - values) <= 0.01 * np.minimum(abs(values), abs(1 - values))
    return is_float & (is_close | (rounded == values))


def _split_rows(columns: Columns, rows: np.ndarray, static_names: Collection[str]) -> list[Group]:
    """Group rows by the values that are static or cannot be traced."""
    keys = {}
    for name, column in columns.items():
        is_traceable = _find_traceable_values(column[rows]) & (name not in static_names)
        if not is_traceable.all():
            values = column[rows].tolist()
            keys[name] = [None if ok else make_hash_key(x) for ok, x in zip(is_traceable, values)]
    members: dict[tuple[Any, ...], Any] = {} if keys else {(): rows}
    for index, key in zip(rows, zip(*keys.values())):
        members.setdefault(key, []).append(index)
    groups = []
    for parts, indices in members.items():
        static = {name: columns[name] for name, x in zip(keys, parts) if x is not None}
        traced = {name: x[indices] for name, x in columns.items() if name not in static}
        traced = {name: x.astype(float) if x.dtype == object else x for name, x in traced.items()}
        groups.append(Group(np.asarray(indices), get_row(static, indices[0]), traced))
    return groups


class TrialGrouper:
    """Traces the trials of one algorithm, and finds the hyperparameters that must be static."""

    def __init__(
        self, context: AlgorithmContext, backend: Backend, static_names: Collection[str]
    ) -> None:
        self.context, self._backend = context, backend
        self.static_names = {*static_names, *context.source.hyperparam_names}
        # An entry holds its group, since a key may hold the `id` of a static value.
        self._cache: dict[Hashable, tuple[Group, TracedAlgorithm]] = {}
        self._verified: set[TracedAlgorithm] = set()

    def trace_group(self, group: Group) -> TracedAlgorithm:
        if group.trace_key not in self._cache:
            first = {name: _get_traced_dtype(x).type(x[0]) for name, x in group.traced.items()}
            functions = bind_algorithm(self.context, group.static, group.traced)
            self._cache[group.trace_key] = group, TracedAlgorithm(functions, first, self._backend)
        return self._cache[group.trace_key][1]

    def trace_single_trial(self, hyperparams: Hyperparams) -> TracedAlgorithm:
        """Trace a trial in a way that does not depend on the trials that were swept with it."""
        floats = {k for k, x in hyperparams.items() if type(x) is float} - self.static_names
        static = select_names(hyperparams, hyperparams.keys() - floats)
        traced = {name: np.array([x]) for name, x in hyperparams.items() if name in floats}
        return self.trace_group(Group(np.zeros(1, int), static, traced))

    def split_trials(self, columns: Columns, trial_count: int, expects_more: bool) -> list[Group]:
        """Return groups by value alone. Columns that may mix 1 and 1.0 are converted in place."""
        functions = bind_algorithm(self.context, {}, columns)
        for name in (functions.get_type_agnostic_names() & columns.keys()) - self.static_names:
            columns[name] = to_numeric_column(columns[name])
        constant = [k for k, x in columns.items() if x.dtype.kind == "i" and x.min() == x.max()]
        static_names = self.static_names.union(() if expects_more else constant)
        return _split_rows(columns, np.arange(trial_count), static_names)

    def trace_trials(self, columns: Columns, group: Group) -> list[tuple[Group, TracedAlgorithm]]:
        """Trace a group, and split it further if some of its hyperparameters must be static."""
        if self.static_names.isdisjoint(group.traced):
            if not (untraceable := self._find_untraceable_names(group)):
                self._verified.add(algorithm := self.trace_group(group))
                return [(group, algorithm)]
            self.static_names.update(untraceable)
        parts = _split_rows(
            columns, group.rows, self.static_names | (columns.keys() - group.traced)
        )
        if len(parts) > MAX_STATIC_GROUPS:
            names = sorted(self.static_names.intersection(group.traced))
            raise ValueError(
                f"{', '.join(f'`{name}`' for name in names)} cannot be traced, as when Python "
                f"branches on it, so these trials need {len(parts):,} programs. Use jnp.where, or "
                f"pass static={names} to compile them all."
            )
        return [pair for part in parts for pair in self.trace_trials(columns, part)]

    def _try_trace(self, group: Group) -> TracedAlgorithm | None:
        try:
            return self.trace_group(group)
        except Exception:  # user code fails on a tracer in too many ways to list
            if not group.traced:
                raise
            return None

    def _find_untraceable_names(self, group: Group) -> list[str]:
        """Return the names whose tracers would fail, or would not act as Python's numbers do."""
        names = list(group.traced)
        if (algorithm := self._try_trace(group)) is None:
            self.trace_group(group.select_trial(0, ()))  # raises any error unrelated to tracers
            return [x for x in names if not self._try_trace(group.select_trial(0, [x]))] or names
        if algorithm in self._verified:
            return []
        integers = [name for name in names if group.traced[name].dtype.kind == "i"]
        return (
            [x for x in integers if not all(usage.is_exact for usage in algorithm.get_usage(x))]
            or self._find_structural_names(algorithm, group)
            or self._find_type_dependent_names(algorithm, group)
        )

    def _find_structural_names(self, algorithm: TracedAlgorithm, group: Group) -> list[str]:
        """A module keeps a Python float as a static field, but would train a traced one."""
        functions = algorithm.functions
        if not (names := [name for name in group.traced if name in functions.init_names]):
            return []
        static = functions.make_static(get_row(group.traced, 0))
        _, specs = TracedFunction(static.create_model, {}, INDEX).output
        is_same = all(functions.specs[name].paths == spec.paths for name, spec in specs.items())
        return [] if is_same and not functions.leaks_tracers() else names

    def _find_type_dependent_names(self, algorithm: TracedAlgorithm, group: Group) -> list[str]:
        """Return the names for which Python's number gives another computation than a tracer."""
        names = [x for x in group.traced if x not in algorithm.functions.get_type_agnostic_names()]

        def is_equivalent(index: int, static_names: list[str]) -> bool:
            values = get_row(group.traced, index)
            try:
                traced = algorithm.trace_hyperparam_users(static_names, {})
                static = algorithm.trace_hyperparam_users(
                    static_names, select_names(values, static_names)
                )
            except Exception:  # if it is an error, tracing the static groups raises it
                return False
            is_same = all(are_equivalent(*pair, values) for pair in zip(traced, static))
            algorithm.is_step_pure |= is_same and algorithm.step in traced
            return is_same

        # A trial with no zero, since a coefficient of 0 would hide the term that it multiplies.
        zero_counts = sum((group.traced[name] == 0 for name in names), np.zeros(len(group.rows)))
        indices = {int(zero_counts.argmin())} if names else set()
        for name in names:
            magnitudes = abs(group.traced[name])
            if not any(usage.is_read for usage in algorithm.get_usage(name)):
                indices |= {int(group.traced[name].argmin()), int(group.traced[name].argmax())}
            elif not magnitudes[list(indices)].any():
                indices.add(int(magnitudes.argmax()))
        for index in indices:
            if not is_equivalent(index, names):
                return [name for name in names if not is_equivalent(index, [name])] or names
        return []
