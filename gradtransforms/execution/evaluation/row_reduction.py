"""Computes a function of all rows from one chunk of rows at a time.

The function is traced for a chunk and for the whole set. A value whose shape differs between the
traces has a row axis, and an operation that removes that axis is a reduction. Reductions are
computed for each chunk and combined; everything else comes from the whole set's trace. So a masked
mean, a perplexity or a variance is exact, in the memory of one chunk.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradtransforms.tracing.flat_jaxpr import Operation, trace_flat_jaxpr
from gradtransforms.tracing.jaxpr_analysis import list_nested_scalars

_COMBINERS = {
    "reduce_sum": "add", "dot_general": "add", "scatter-add": "add", "reduce_max": "maximum",
    "reduce_min": "minimum", "reduce_and": "bitwise_and", "reduce_or": "bitwise_or",
}  # fmt: skip
_ORDERED_PRIMITIVES = "sort", "cum", "rev", "top_k"
_AXIS_FREE_PARAMS = {"accuracy", "new_dtype", "out_dtype", "sharding", "weak_type", "y"}
_ROW_PRESERVING_PRIMITIVES = {
    "argmax", "argmin", "broadcast_in_dim", "dot_general", "random_bits", "reduce_and",
    "reduce_max", "reduce_min", "reduce_or", "reduce_sum", "squeeze", "transpose",
}  # fmt: skip


class NotSeparableError(ValueError):
    """The function cannot be computed from chunks of rows."""


def get_combiner(total_name: str) -> str:
    """Return the name of the NumPy ufunc that combines two partial results of a reduction."""
    return total_name.rpartition(" ")[2]


class RowReduction:
    """`function(batch)`, split into passes over chunks that have the shapes of `chunk`.

    A reduction whose operand depends on another, as a variance does on a mean, is in a later pass.
    """

    def __init__(self, function: Callable[[Any], Any], chunk: Any, whole_shapes: Any) -> None:
        whole = jax.tree.map(_resize_type, chunk, whole_shapes)
        self._chunk, _ = trace_flat_jaxpr(function, chunk)
        self._whole, self._structure = trace_flat_jaxpr(function, whole)
        self._inputs = dict(zip(self._chunk.inputs, jax.tree.leaves(chunk)))
        structures = [
            [(operation.name, *operation[1:]) for operation in flat.operations]
            for flat in (self._chunk, self._whole)
        ]
        if structures[0] != structures[1] or len(self._chunk.avals) != len(self._whole.avals):
            raise NotSeparableError("its operations depend on the number of rows")
        self._row_axes = self._find_row_axes()
        self._reductions: dict[int, tuple[str, int, Operation]] = {}
        """By output index: the total's name, its pass, and the operation."""
        self._assign_passes()
        self.pass_count = max((index + 1 for _, index, _ in self._reductions.values()), default=0)

    @property
    def max_total_rank(self) -> int:
        """The most axes longer than 1 that a reduction leaves."""
        shapes = map(self._chunk.get_shape, self._reductions)
        return max((sum(size > 1 for size in shape) for shape in shapes), default=0)

    @property
    def is_proven(self) -> bool:
        """Whether every operation is known to treat each row alone, whatever its position."""
        return self._row_axes.keys().isdisjoint(self._chunk.constants) and all(
            self._treats_rows_alone(operation)
            for operation in self._chunk.operations
            if not self._row_axes.keys().isdisjoint(operation.outputs)
        )

    def _treats_rows_alone(self, operation: Operation) -> bool:
        name, params = operation.name, operation.equation.params
        if name in _ROW_PRESERVING_PRIMITIVES or params.keys() <= _AXIS_FREE_PARAMS:
            return True
        axis = self._row_axes.get(operation.outputs[0])
        if name in ("iota", "concatenate", "split"):
            return params.get("dimension", params.get("axis")) != axis
        if name == "gather" and operation.inputs[0] not in self._row_axes:
            return True  # a table lookup
        if axis is None or (source := self._row_axes.get(operation.inputs[0])) is None:
            return False
        before, after = map(self._chunk.get_shape, (operation.inputs[0], operation.outputs[0]))
        match name:
            case "slice":
                return before[source] == after[axis]
            case "reshape":
                is_aligned = math.prod(before[:source]) == math.prod(after[:axis])
                return is_aligned and params["dimensions"] is None
            case "gather":
                dimensions = params["dimension_numbers"]
                is_whole = params["slice_sizes"][source] == before[source]
                return is_whole or source in dimensions.operand_batching_dims
            case "conv_general_dilated":
                return params["dimension_numbers"].lhs_spec[0] == source
            case "reduce_window_max" | "reduce_window_sum":
                return params["window_dimensions"][source] == 1
        return False

    def _find_row_axes(self) -> dict[int, int]:
        used = [index for x in self._chunk.operations for index in (*x.inputs, *x.outputs)]
        axes, ratios = {}, set()
        for index in {*self._chunk.inputs, *used}:
            shapes = self._chunk.get_shape(index), self._whole.get_shape(index)
            differing = [axis for axis, (a, b) in enumerate(zip(*shapes)) if a != b]
            if differing:
                axes[index] = differing[0]
                ratios.add(shapes[0][differing[0]] / shapes[1][differing[0]])
            if len(differing) > 1 or len(ratios) > 1:
                raise NotSeparableError("it combines one row with another")
        return axes

    def _assign_passes(self) -> None:
        first_pass: dict[int, int] = {}  # in which each value can be computed
        used = {*self._chunk.outputs, *(i for x in self._chunk.operations for i in x.inputs)}
        for operation, whole in zip(self._chunk.operations, self._whole.operations):
            pass_index = max((first_pass.get(index, 0) for index in operation.inputs), default=0)
            reads_rows = not self._row_axes.keys().isdisjoint(operation.inputs)
            if reads_rows and self._depends_on_other_rows(operation, whole):
                raise NotSeparableError(f"it applies `{operation.name}` across rows")
            if reads_rows and used.intersection(operation.outputs) - self._row_axes.keys():
                is_chained = operation.name == "scatter-add" and first_pass.get(operation.inputs[0])
                if operation.name not in _COMBINERS or is_chained:
                    raise NotSeparableError(f"it reduces rows with `{operation.name}`")
                name = f"{len(self._reductions)} {_COMBINERS[operation.name]}"
                self._reductions[operation.outputs[0]] = name, pass_index, operation
                pass_index += 1
            first_pass |= dict.fromkeys(operation.outputs, pass_index)

    def _depends_on_other_rows(self, operation: Operation, whole: Operation) -> bool:
        params = operation.equation.params
        if operation.name.startswith(_ORDERED_PRIMITIVES):
            axes = params.get("dimensions") or [params.get("dimension", params.get("axis"))]
            return self._row_axes.get(operation.inputs[0]) in axes
        if operation.name == "scan" and params["length"] != whole.equation.params["length"]:
            return not self._row_axes.keys() >= set(operation.outputs)  # a carry has no row axis
        # A number inside a loop, such as a row count, cannot be replaced by the whole set's.
        in_chunk, in_whole = (list_nested_scalars(x.equation) for x in (operation, whole))
        return not np.array_equal(in_chunk, in_whole, equal_nan=True)

    def _compute_values(self, totals: Mapping[str, Any], targets: list[int]) -> list[Any]:
        known = {i: name for i, (name, *_) in self._reductions.items() if name in totals}
        values = self._whole.constants | self._inputs
        values |= {i: x for i, x in self._chunk.constants.items() if i in self._row_axes}
        for index, name in known.items():
            values[index], operation = totals[name], self._reductions[index][2]
            if operation.name == "scatter-add":
                values[index] += self._whole.compute_values({}, operation.inputs[:1])[
                    operation.inputs[0]
                ]
        for index in self._chunk.find_dependencies(targets, known):
            operation = self._chunk.operations[index]
            operands = [values[i] for i in operation.inputs]
            if self._row_axes.keys().isdisjoint([*operation.inputs, *operation.outputs]):
                operation = self._whole.operations[index]
            elif operation.name == "scatter-add" and operation.outputs[0] in self._reductions:
                operands[0] = jnp.zeros_like(operands[0])  # added once, to the total
            values.update(zip(operation.outputs, operation.bind_operands(operands)))
        return [values[index] for index in targets]

    def reduce_chunk(self, pass_index: int, totals: Mapping[str, Any]) -> dict[str, jax.Array]:
        """Return this chunk's part of each total of a pass, given the totals of earlier passes."""
        names = {i: name for i, (name, index, _) in self._reductions.items() if index == pass_index}
        return dict(zip(names.values(), self._compute_values(totals, list(names))))

    def compute_result(self, totals: Mapping[str, Any]) -> Any:
        """Return the function's value on the whole set, given the totals of every pass."""
        outputs = self._compute_values(totals, self._whole.outputs)
        return self._structure.unflatten(map(jnp.asarray, outputs))


def _resize_type(array: jax.Array, resized: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    sharding = jax.typeof(array).sharding
    is_explicit = sharding.mesh.explicit_axes
    return jax.ShapeDtypeStruct(
        resized.shape, array.dtype, sharding=sharding if is_explicit else None
    )


def reduce_chunks(function: Callable[[Any], Any], chunks: list[Any], whole_shapes: Any) -> Any:
    """Return `function` of the rows of all `chunks`, computed from one chunk at a time."""
    reductions = [RowReduction(function, chunk, whole_shapes) for chunk in chunks]
    totals: dict[str, jax.Array] = {}
    for pass_index in range(reductions[0].pass_count):
        for partials in [reduction.reduce_chunk(pass_index, totals) for reduction in reductions]:
            for name, partial in partials.items():
                combine = getattr(jnp, get_combiner(name))
                totals[name] = combine(totals[name], partial) if name in totals else partial
    return reductions[0].compute_result(totals)
