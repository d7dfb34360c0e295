"""Finds the outputs of a model's last layers in the flat jaxpr of its evaluation."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradtransforms.execution.evaluation.loops import Loop
from gradtransforms.tracing.flat_jaxpr import FlatJaxpr, Operation

_LAYER_PRIMITIVES = {"dot_general", "conv_general_dilated", "gather", "scan"}
_MAX_STACKED_LOGITS = 2**26
"""A scan may exist so that its logits are never in memory together."""
_PROBE_ROW_COUNT = 256
"""The rows on which the loss is probed, in a loop whose logits are not stacked."""

type Weights = Mapping[int, frozenset[int]]
"""For each value that is computed from parameters alone, the indices of those parameters."""


class Layer(NamedTuple):
    """Identifies a layer across traces, in which the indices of values differ."""

    params: tuple[int, ...]
    column_count: int


class Logits(NamedTuple):
    shape: tuple[int, ...]
    row_axes: list[int]
    """The axes that run over examples or tokens, not over classes."""
    params: frozenset[int]
    is_stacked: bool = False
    """Whether the first axis runs over the iterations of a loop."""
    repeat_index: int | None = None
    """If `shape` covers only a loop's first iterations, the index of the ratio of all to those."""

    def count_repeats(self, flat: FlatJaxpr, known: Mapping[int, Any]) -> Any:
        index = self.repeat_index
        return 1 if index is None else flat.compute_values(known, [index])[index]

    @property
    def row_shape(self) -> list[int]:
        return [size if axis in self.row_axes else 1 for axis, size in enumerate(self.shape)]

    @property
    def column_shape(self) -> list[int]:
        return [1 if axis in self.row_axes else size for axis, size in enumerate(self.shape)]

    @property
    def layer(self) -> Layer:
        return Layer(tuple(sorted(self.params)), math.prod(self.column_shape))


def find_logits(flat: FlatJaxpr, params: Weights, targets: Sequence[int]) -> dict[int, Logits]:
    """Return each layer's output that reaches one of `targets` through no other layer.

    A loop that holds both such a layer and a loss is replaced in `flat`, to expose its logits.
    """
    weights, layers, used = _find_layers(flat, params, targets, set())
    # A `while` before a layer may only prepare its weights, as a power iteration does.
    if last_loops := {i for x in flat.operations if x.name == "while" for i in x.outputs} & used:
        weights, layers, used = _find_layers(flat, params, targets, last_loops)
    logits: dict[int, Logits] = {}
    for operation, sources in layers:
        outputs = [i for i in operation.outputs if i in used and flat.has_dtype(i, jnp.floating)]
        is_loop = outputs and operation.name in ("scan", "while")
        if is_loop and (exposed := _expose_logits(flat, operation, weights, outputs)):
            logits |= exposed
            continue
        for index in outputs:
            shape = flat.get_shape(index)
            axes = [x for x in _find_row_axes(operation, weights, len(shape)) if shape[x] > 1]
            logits[index] = Logits(shape, axes, sources)
    return logits


def _find_layers(
    flat: FlatJaxpr, params: Weights, targets: Sequence[int], loop_outputs: set[int]
) -> tuple[Weights, list[tuple[Operation, frozenset[int]]], set[int]]:
    """Return the weights, each layer with its parameters, and the values after the last layers."""
    weights, activations, layers = dict(params), set[int](), []
    for operation in flat.operations:
        weight_operands = weights.keys() & operation.inputs
        sources = frozenset[int]().union(*(weights[index] for index in weight_operands))
        sizes = {index: math.prod(flat.get_shape(index)) for index in operation.inputs}
        data = [index for index, size in sizes.items() if index not in weights and size > 1]
        is_product = (  # as in (x * w).sum(axis=1)
            operation.name == "mul"
            and activations.isdisjoint(data)
            and any(sizes[i] > sizes[j] for i in data for j in weight_operands)
        )
        is_layer = operation.name in _LAYER_PRIMITIVES or loop_outputs.intersection(
            operation.outputs
        )
        if weight_operands and data and (is_layer or is_product):
            layers.append((operation, sources))
            activations.update(operation.outputs)
        elif activations.intersection(operation.inputs):
            activations.update(operation.outputs)
        elif weight_operands:
            weights |= dict.fromkeys(operation.outputs, sources)
    outputs = [index for layer, _ in layers for index in layer.outputs]
    return weights, layers, _find_used_values(flat, targets, outputs)


def _find_used_values(flat: FlatJaxpr, targets: Sequence[int], known: Collection[int]) -> set[int]:
    operations = (flat.operations[i] for i in flat.find_dependencies(targets, known))
    return {*targets, *(index for operation in operations for index in operation.inputs)}


def _find_row_axes(layer: Operation, weights: Weights, rank: int) -> list[int]:
    dimensions: Any = layer.equation.params.get("dimension_numbers")
    if layer.name == "dot_general":
        (contracted, _), (batched, _) = dimensions
        left: Any = layer.equation.invars[0].aval
        split = left.ndim - len(contracted)  # the output has the left operand's axes first
        is_weight_left = layer.inputs[0] in weights
        return [*range(len(batched)), *range(split, rank)] if is_weight_left else [*range(split)]
    class_axis = dimensions.out_spec[1] if layer.name == "conv_general_dilated" else rank - 1
    return [axis for axis in range(rank) if axis != class_axis or rank == 1]


def _expose_logits(
    flat: FlatJaxpr, operation: Operation, weights: Weights, used_outputs: list[int]
) -> dict[int, Logits]:
    """Make the logits of a loop's body values of `flat`, if the body holds a loss too."""
    loop = Loop(flat, operation)
    body = loop.body
    inputs = {j: i for j, i in loop.outer_inputs.items() if j not in loop.carry_inputs}
    targets = [j for i, j in zip(operation.outputs, body.outputs) if i in used_outputs]
    logits = find_logits(body, {j: weights[i] for j, i in inputs.items() if i in weights}, targets)
    reads_labels = any(
        inputs[j] not in weights and flat.get_shape(inputs[j])
        for j in inputs.keys() & _find_used_values(body, targets, logits)
    )
    size = sum(math.prod(x.shape) for x in logits.values())
    if not (reads_labels and size and loop.length) or loop.is_batched:
        return {}
    has_inner_loop = any(x.repeat_index is not None for x in logits.values())
    if loop.length * size <= _MAX_STACKED_LOGITS and not has_inner_loop:
        return _split_scan(flat, operation, loop, logits)
    if sum(math.prod(flat.get_shape(index)) for index in used_outputs) >= loop.length * size:
        return {}  # it returns every logit, and so holds no loss
    # A layer whose output returns to its input is a solver's dynamics, and no last layer.
    carried = loop.find_dependent_values(logits, floats_only=True).intersection(loop.carry_inputs)
    if body.find_dependents(carried, floats_only=True).intersection(logits):
        return {}
    row_count = min(math.prod(x.row_shape) for x in logits.values())
    limit = min(loop.length, math.ceil(_PROBE_ROW_COUNT / row_count), _MAX_STACKED_LOGITS // size)
    return _intercept_logits(flat, operation, loop, logits, max(limit, 1))


def _add_stacked_logits(
    flat: FlatJaxpr, body: FlatJaxpr, logits: dict[int, Logits], length: int
) -> dict[int, Logits]:
    stacked = {}
    for index, x in logits.items():
        aval, shape = body.avals[index], (length, *x.shape)
        sharding = aval.sharding.update(spec=jax.P(None, *aval.sharding.spec))
        axes = [0] * (length > 1) + [axis + 1 for axis in x.row_axes]
        stacked_index = flat.add_value(aval.update(shape=shape, sharding=sharding))
        stacked[stacked_index] = Logits(shape, axes, x.params, is_stacked=True)
    return stacked


def _split_scan(
    flat: FlatJaxpr, scan: Operation, loop: Loop, logits: dict[int, Logits]
) -> dict[int, Logits]:
    """Replace `scan` by one that stacks its logits and one that reads them."""

    def run_body(known: dict[int, Any], supplied: Sequence[Any]) -> list[Any]:
        indices = [*loop.body.outputs, *logits]
        values = loop.body.compute_values(known | dict(zip(logits, supplied)), indices)
        return [values[index] for index in indices]

    def run_scan(*operands: Any) -> list[Any]:
        """Return the outputs and then the logits, which further `operands` may supply."""
        return loop.run_iterations(operands, run_body, operands[len(scan.inputs) :])[0]

    stacked = _add_stacked_logits(flat, loop.body, logits, loop.length)
    position = flat.operations.index(scan)
    flat.operations[position : position + 1] = [
        scan._replace(outputs=[*stacked], function=lambda *x: run_scan(*x)[len(scan.outputs) :]),
        scan._replace(inputs=[*scan.inputs, *stacked], function=run_scan),
    ]
    return stacked


def _intercept_logits(
    flat: FlatJaxpr, operation: Operation, loop: Loop, logits: dict[int, Logits], limit: int
) -> dict[int, Logits]:
    """Give a loop whose logits cannot be stacked an operand for each, by default the identity.

    A function is applied to the logits of each iteration. An array replaces those of the first
    `limit` iterations, after which the loop ends.
    """
    body, operand_count = loop.body, len(operation.inputs)

    def run_loop(*operands: Any) -> list[Any]:
        supplied = operands[operand_count:]

        def replace_logits(known: dict[int, Any], arrays: Sequence[Any]) -> list[Any]:
            return body.compute_outputs(known | dict(zip(logits, arrays)))

        def transform_logits(known: dict[int, Any], _: Any) -> list[Any]:
            values = body.compute_values(known, list(logits))
            for index, function in zip(logits, supplied):
                values[index] = apply_to_logits(lambda x, f=function: f(x[None])[0], values[index])
            return body.compute_outputs(values)

        if callable(supplied[0]):
            return loop.run_iterations(operands, transform_logits)[0]
        return loop.run_iterations(operands, replace_logits, supplied, limit)[0]

    def count_repeats(*operands: Any) -> list[Any]:
        count = loop.run_iterations(operands, lambda known, _: body.compute_outputs(known))[1]
        first = loop.get_first_inputs(operands)
        return [
            jnp.maximum(count / limit, 1) * x.count_repeats(body, first) for x in logits.values()
        ]

    stacked = _add_stacked_logits(flat, body, logits, limit)
    flat.constants |= dict.fromkeys(stacked, lambda x: x)
    repeats = [flat.add_value(jax.typeof(1.0)) for _ in stacked]
    position = flat.operations.index(operation)
    flat.operations[position : position + 1] = [
        operation._replace(outputs=repeats, function=count_repeats),
        operation._replace(inputs=[*operation.inputs, *stacked], function=run_loop),
    ]
    return {i: x._replace(repeat_index=j) for (i, x), j in zip(stacked.items(), repeats)}


def apply_to_logits(function: Callable[..., Any], logits: Any) -> Any:
    """Return `function(logits)`, or `function` itself for logits that stay inside a loop."""
    return function if callable(logits) else function(logits)
