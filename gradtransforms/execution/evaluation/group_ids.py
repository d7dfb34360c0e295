"""Detects a metric that pools rows by an ID, which may be local to each batch.

Joining such batches would merge their groups. Counts by label are not pooling: they sum no
continuous value.
"""

import collections
import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gradtransforms.execution.evaluation.loops import Loop
from gradtransforms.tracing.flat_jaxpr import FlatJaxpr, Operation, split_closed_jaxpr

_DISCRETIZING_PRIMITIVES = {"ceil", "floor", "round", "sign"}
_PRODUCT_PRIMITIVES = {"conv_general_dilated", "dot_general"}
_ID_PRIMITIVES = {
    *("broadcast_in_dim", "concatenate", "copy", "gather", "reshape", "slice", "squeeze"),
    *("add", "convert_element_type", "max", "min", "round", "select_n", "sub", "transpose"),
}
"""Those after which a float is still an ID. Others compute from it as from a measurement."""
_ITERATION = "iteration"
"""The origin of a value that changes from one iteration of a loop to the next."""


class _Source(NamedTuple):
    """A leaf of the batch that may hold IDs, or one column of it."""

    leaf: int
    is_float: bool
    column: int | None = None


type _Key = frozenset[_Source]


class _Comparison(NamedTuple):
    """A test of IDs against one scalar, as in `ids == 3`."""

    ids: _Key
    scalar: frozenset[Hashable]
    is_equality: bool


@dataclasses.dataclass(frozen=True)
class _Provenance:
    is_continuous: bool = False
    """Whether a path of floats leads to the value from a float input."""
    has_row_index: bool = False
    ids: _Key = frozenset()
    """The sources from which a discrete value, or a float ID, is computed."""
    one_hots: frozenset[tuple[_Key, int]] = frozenset()
    """The `ids` and the width of each one-hot encoding whose axis the value still has."""
    comparisons: frozenset[_Comparison] = frozenset()
    """Those on which it depends, except through a reduction over rows."""
    origins: frozenset[Hashable] = frozenset()
    """Tokens that differ between scalars that may differ, such as the literals that they use."""

    def __or__(self, other: "_Provenance") -> "_Provenance":
        return _Provenance(*map(operator.or_, vars(self).values(), vars(other).values()))


def may_hold_ids(array: np.ndarray) -> bool:
    """Whether the array holds whole numbers, or some column of it does."""
    if not jnp.issubdtype(array.dtype, jnp.floating):
        return array.dtype.kind in "iu"
    row_axes = tuple(range(array.ndim - 1)) if array.ndim > 1 else None
    return bool(_is_whole(array).all(row_axes).any())


def find_repeated_group_ids(
    flat: FlatJaxpr, row_count: int, iter_batches: Callable[[], Iterable[Any]]
) -> str | None:
    """Return the path of a leaf by which `flat` pools rows, if an ID in it recurs across batches.

    The last inputs of `flat` are a batch's leaves. An axis is taken to run over rows if its size is
    a multiple of `row_count`.
    """
    paths = [path for path, _ in jax.tree.leaves_with_path(next(iter(iter_batches())))]
    leaves = {index: leaf for leaf, index in enumerate(flat.inputs[-len(paths) :])}
    sources = {
        index: _Source(leaf, flat.has_dtype(index, jnp.floating))
        for index, leaf in leaves.items()
        if flat.has_dtype(index, jnp.number)
    }
    sources |= _find_float_columns(flat, sources)

    def iter_arrays(source: _Source) -> Iterator[np.ndarray]:
        arrays = (jax.tree.leaves(batch)[source.leaf] for batch in iter_batches())
        return (x if source.column is None else x[..., source.column] for x in arrays)

    def find_group_keys(masks: set[_Source], fractional: set[_Source]) -> list[_Key]:
        initial = {}
        for index in {*flat.inputs, *sources}:
            source = sources.get(index)
            initial[index] = _Provenance(
                source not in masks and flat.has_dtype(index, jnp.inexact),
                ids=frozenset([source] if source and source not in fractional else []),
                origins=frozenset([("input", index)]),
            )
        analysis = _PoolingAnalysis(row_count)
        analysis.propagate_provenance(flat, initial)
        return analysis.group_keys + _find_partitions(analysis.reduced_comparisons)

    if not find_group_keys(set(), set()):  # spares reading the batches
        return None
    # A sum that is weighted by a mask of floats is still a count.
    masks = {s for s in sources.values() if all(np.isin(x, (0, 1)).all() for x in iter_arrays(s))}
    fractional = {
        s for s in sources.values() if not all(_is_whole(x).all() for x in iter_arrays(s))
    }
    for key in find_group_keys(masks, fractional):
        if all(_has_repeated_ids(iter_arrays(source)) for source in key):
            leaf, _, column = min(key - masks or key, key=lambda source: source.leaf)
            return jax.tree_util.keystr(paths[leaf]) + (
                "" if column is None else f"[..., {column}]"
            )
    return None


def _is_whole(array: np.ndarray) -> np.ndarray:
    return (np.floor(array) == array) | np.isnan(array)  # a NaN is padding


def _has_repeated_ids(arrays: Iterable[np.ndarray]) -> bool:
    ids = np.concatenate([np.unique(x[x >= 0]) for x in arrays])  # a negative ID is padding
    return len(np.unique(ids)) < len(ids)


def _find_float_columns(flat: FlatJaxpr, leaves: dict[int, _Source]) -> dict[int, _Source]:
    """Return the values that are one column of a float leaf, which a data frame becomes."""
    tables = {i: (x, len(flat.get_shape(i)) - 1) for i, x in leaves.items() if x.is_float}
    columns = {}
    for operation in flat.operations:
        if not operation.inputs or operation.inputs[0] not in tables:
            continue
        (source, axis), params = tables[operation.inputs[0]], operation.equation.params
        starts: Iterable[int] = ()
        if operation.name == "transpose":
            tables[operation.outputs[0]] = source, params["permutation"].index(axis)
        elif operation.name == "slice":
            starts = [params["start_indices"][axis]]
        elif operation.name == "split" and params["axis"] == axis:
            starts = itertools.accumulate(params["sizes"], initial=0)
        elif operation.name == "unstack" and params["axis"] == axis:
            starts = itertools.count()
        for index, start in zip(operation.outputs, starts):
            is_column = operation.name == "unstack" or flat.get_shape(index)[axis] == 1
            if is_column and len(flat.get_shape(operation.inputs[0])) > 1:
                columns[index] = source._replace(column=start)
    return columns


def _find_partitions(masks: Iterable[frozenset[_Comparison]]) -> list[_Key]:
    """Return the IDs by which several of `masks` each select a group.

    Masks of padding are no partition: they share their scalars, or one only adds to another's.
    """
    keys, masks = [], set(masks)
    for ids in {x.ids for mask in masks for x in mask}:
        tests = [{x for x in mask if x.ids == ids} for mask in masks]
        equal = {frozenset(x.scalar for x in test if x.is_equality) for test in tests}
        compared = {frozenset(x.scalar for x in test) for test in tests}
        is_iterated = any(_ITERATION in x.scalar for test in tests for x in test)
        if is_iterated or _count_peer_sets(equal) > 1 or _count_peer_sets(compared) > 2:
            keys.append(ids)
    return keys


def _count_peer_sets(sets: set[frozenset[Any]]) -> int:
    """Return the largest number of sets that have one size, so that none contains another."""
    return max(collections.Counter(map(len, sets)).values())


class _PoolingAnalysis:
    def __init__(self, row_count: int) -> None:
        self._row_count = row_count
        self.group_keys: list[_Key] = []
        """For each operation that pools rows, the sources from which its IDs are computed."""
        self.reduced_comparisons: list[frozenset[_Comparison]] = []
        """The `comparisons` of each continuous value that is reduced over rows."""

    def propagate_provenance(
        self, flat: FlatJaxpr, initial: dict[int, _Provenance]
    ) -> list[_Provenance]:
        """Return the provenance of each output, and append to the two lists."""
        values = dict(initial)
        for index, constant in flat.constants.items():
            is_number = not flat.get_shape(index) and flat.has_dtype(index, jnp.number)
            values[index] = _Provenance(
                has_row_index=bool(self._find_row_axes(flat, index)),
                origins=frozenset([np.asarray(constant).item() if is_number else id(constant)]),
            )
        for operation in flat.operations:
            operands = [values[i] for i in operation.inputs]
            if operation.name in ("cond", "scan", "shard_map", "while"):
                values.update(zip(operation.outputs, self._enter_bodies(flat, operation, operands)))
                continue
            self.group_keys += self._find_group_keys(flat, operation, operands)
            for index in set(operation.outputs) - initial.keys():
                values[index] = self._compute_provenance(flat, operation, operands, index)
        return [values[index] for index in flat.outputs]

    def _enter_bodies(
        self, flat: FlatJaxpr, operation: Operation, operands: list[_Provenance]
    ) -> Iterator[_Provenance]:
        params, outputs = operation.equation.params, []
        is_loop = operation.name in ("scan", "while")
        varying = Loop(flat, operation).varying_inputs if is_loop else []
        for jaxpr in params.get("branches") or [params.get("body_jaxpr") or params["jaxpr"]]:
            body = FlatJaxpr.from_jaxpr(*split_closed_jaxpr(jaxpr))
            inputs = dict(zip(body.inputs[::-1], operands[::-1]))
            for index in varying:
                inputs[index] |= _Provenance(origins=frozenset([_ITERATION]))
            outputs.append(self.propagate_provenance(body, inputs))
        return map(_merge_provenances, zip(*outputs))

    def _reduces_rows(self, flat: FlatJaxpr, operation: Operation) -> bool:
        name, params = operation.name, operation.equation.params
        if name == "dot_general":
            axes = params["dimension_numbers"][0][0]
        else:
            axes = params.get("axes", ()) if name.startswith(("reduce_", "arg")) else ()
        return bool(axes and self._find_row_axes(flat, operation.inputs[0]).intersection(axes))

    def _find_row_axes(self, flat: FlatJaxpr, index: int) -> set[int]:
        return {i for i, size in enumerate(flat.get_shape(index)) if size % self._row_count == 0}

    def _compute_provenance(
        self, flat: FlatJaxpr, operation: Operation, operands: list[_Provenance], output: int
    ) -> _Provenance:
        name, merged, shape = operation.name, _merge_provenances(operands), flat.get_shape(output)
        shapes, params = list(map(flat.get_shape, operation.inputs)), operation.equation.params
        comparisons = set() if self._reduces_rows(flat, operation) else set(merged.comparisons)
        is_contraction = name in _PRODUCT_PRIMITIVES or name.startswith(("reduce_", "arg"))
        one_hots = {x for x in merged.one_hots if x[1] in shape and not is_contraction}
        if name in ("eq", "ne"):
            for operand, operand_shape, other, other_shape in zip(
                operands, shapes, operands[::-1], shapes[::-1]
            ):
                width = math.prod(shape) // max(math.prod(operand_shape), 1)
                if operand.ids and width > 1:
                    one_hots.add((operand.ids, width))
                elif operand.ids and math.prod(other_shape) == 1 < math.prod(shape):
                    comparisons.add(_Comparison(operand.ids, other.origins, name == "eq"))
        elif name == "gather" and operands[1].ids:
            is_square = shapes[0] == shape[-1:] * 2
            if is_square and not operands[0].is_continuous:  # as in eye(width)[ids]
                one_hots.add((operands[1].ids, shape[-1]))
        elif name in ("concatenate", "stack"):  # of masks, one for each group
            width = shape[params["axis" if name == "stack" else "dimension"]]
            one_hots |= {(x, width) for x in _find_partitions(x.comparisons for x in operands)}
        is_float = flat.has_dtype(output, jnp.inexact) and name not in _DISCRETIZING_PRIMITIVES
        is_continuous = is_float and merged.is_continuous
        keeps_floats = (
            name in _ID_PRIMITIVES
            and flat.has_dtype(output, jnp.number)
            and all(x.ids for x in operands if x.is_continuous)
        )
        ids = {x for x in merged.ids if (keeps_floats if x.is_float else not is_continuous)}
        is_row_index = name == "iota" and params["dimension"] in self._find_row_axes(flat, output)
        has_row_index = not is_continuous and (merged.has_row_index or is_row_index)
        origins = set() if is_continuous and not ids else set(merged.origins)
        if name in ("slice", "split", "unstack"):
            origins.add((params.get("start_indices"), operation.outputs.index(output)))
        sets: list[set[Any]] = [ids, one_hots, comparisons, origins]
        return _Provenance(is_continuous, has_row_index, *map(frozenset, sets))

    def _find_group_keys(
        self, flat: FlatJaxpr, operation: Operation, operands: list[_Provenance]
    ) -> list[_Key]:
        name, params = operation.name, operation.equation.params
        row_axes = [self._find_row_axes(flat, index) for index in operation.inputs]
        if name.startswith("scatter"):
            _, indices, updates = operands
            batch_axes = params["dimension_numbers"].scatter_indices_batching_dims
            is_by_row = row_axes[0] and (indices.has_row_index or row_axes[1] & set(batch_axes))
            is_pooling = updates.is_continuous and row_axes[1] and not is_by_row
            return [indices.ids] if is_pooling and indices.ids else []
        merged = _merge_provenances(operands)
        if not (merged.is_continuous and self._reduces_rows(flat, operation)):
            return []
        self.reduced_comparisons.append(merged.comparisons)
        # A sum over the one-hot axis too, as in a cross-entropy, leaves no value for each group.
        # One whose width is the row count compares the IDs of pairs of rows.
        shape = flat.get_shape(operation.outputs[0])
        return [ids for ids, width in merged.one_hots if width in (*shape, self._row_count)]


def _merge_provenances(provenances: Iterable[_Provenance]) -> _Provenance:
    return functools.reduce(operator.or_, provenances, _Provenance())
