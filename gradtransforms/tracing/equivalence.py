"""Verifies that tracing a hyperparameter gives the computation that its Python value gives.

Code can tell a tracer from a number, as with `isinstance(x, float)`, and raise no error. So both
traces become expression graphs, with scalar arithmetic folded, and the graphs are compared.
"""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradtransforms.tracing.flat_jaxpr import FlatJaxpr, Operation, split_closed_jaxpr
from gradtransforms.tracing.jaxpr_analysis import TracedFunction, are_arrays_equal

# Folding with NumPy saves one compilation for each primitive. Others are folded by JAX.
_NUMPY_FUNCTIONS: dict[str, Any] = {
    "abs": np.abs, "add": np.add, "and": np.bitwise_and, "eq": np.equal, "ge": np.greater_equal,
    "gt": np.greater, "le": np.less_equal, "lt": np.less, "max": np.maximum, "min": np.minimum,
    "mul": np.multiply, "ne": np.not_equal, "neg": np.negative, "sub": np.subtract,
    "convert_element_type": np.asarray, "select_n": lambda index, *cases: cases[int(index)],
}  # fmt: skip


@dataclasses.dataclass(frozen=True, eq=False)
class _Node:
    label: Any
    operands: Sequence["_Node"] = ()
    scalar: np.ndarray | None = None
    """The value of every element, if that is known."""
    array: Any = None


def are_equivalent(
    traced: TracedFunction, static: TracedFunction, hyperparams: dict[str, Any]
) -> bool:
    """Whether `traced`, given `hyperparams`, computes what `static` does with them built in."""
    outputs = [_build_outputs(function, hyperparams) for function in (traced, static)]
    if len(outputs[0]) != len(outputs[1]):
        return False
    # Python computes in float64 what a trace does in float32, which matters most in 1 - x.
    distances = [abs(1 - value) for value in hyperparams.values() if value != 1]
    tolerance = 1e-4 + min(2e-2, 2e-7 / min(distances, default=1))
    pending, visited = list(zip(*outputs)), set()
    while pending:
        first, second = pair = pending.pop()
        if pair not in visited:
            if not _are_nodes_equal(first, second, tolerance):
                return False
            visited.add(pair)
            pending += zip(first.operands, second.operands)
    return True


def _are_nodes_equal(first: _Node, second: _Node, tolerance: float) -> bool:
    if first.label != second.label or len(first.operands) != len(second.operands):
        return False
    if first.scalar is None or second.scalar is None:
        return first.array is None or are_arrays_equal(first.array, second.array)
    tolerance *= jnp.issubdtype(first.scalar.dtype, jnp.inexact)
    values = first.scalar.astype(complex), second.scalar.astype(complex)
    return bool(np.isclose(*values, rtol=tolerance, atol=0, equal_nan=True))


def _build_outputs(function: TracedFunction, hyperparams: dict[str, Any]) -> list[_Node]:
    inputs = []
    for position, argument in enumerate(function.examples):
        for path, leaf in jax.tree.leaves_with_path(argument):
            if getattr(leaf, "weak_type", False) and path and path[0].key in hyperparams:
                inputs.append(_make_scalar_node(hyperparams[path[0].key], leaf.dtype))
            else:
                inputs.append(_Node((position, jax.tree_util.keystr(path))))
    return _build_graph(function.flatten_jaxpr(), inputs)


def _make_scalar_node(value: Any, dtype: Any) -> _Node:
    return _Node("scalar", scalar=np.asarray(value).astype(dtype))


def _build_graph(flat: FlatJaxpr, inputs: Sequence[_Node]) -> list[_Node]:
    nodes = dict(zip(flat.inputs, inputs))
    for index, value in flat.constants.items():
        aval = flat.avals[index]
        is_scalar = not (aval.shape or flat.is_ref(index)) and isinstance(aval.dtype, np.dtype)
        nodes[index] = (
            _make_scalar_node(value, aval.dtype) if is_scalar else _Node("array", array=value)
        )
    for operation in flat.operations:
        operands = [nodes[index] for index in operation.inputs]
        has_ref = any(map(flat.is_ref, operation.outputs))
        if not has_ref and (simplified := _simplify_operation(operation, operands)):
            nodes[operation.outputs[0]] = simplified
            continue
        label, operands = _describe_operation(operation, operands)
        for position, index in enumerate(operation.outputs):
            output_type = flat.get_shape(index), getattr(flat.avals[index], "dtype", None)
            nodes[index] = _Node((label, position, output_type), operands)
    return [nodes[index] for index in flat.outputs]


def _simplify_operation(operation: Operation, operands: list[_Node]) -> _Node | None:
    """Fold an operation on known scalars, or remove one that has no effect."""
    equation: Any = operation.equation
    name = operation.name
    if equation.primitive.multiple_results or not isinstance(
        dtype := getattr(equation.outvars[0].aval, "dtype", None), np.dtype
    ):
        return None
    scalars = [x.scalar for x in operands if x.scalar is not None]
    if operands and len(scalars) == len(operands):
        if name == "broadcast_in_dim":
            return operands[0]
        if name in _NUMPY_FUNCTIONS:
            with np.errstate(all="ignore"):
                return _make_scalar_node(_NUMPY_FUNCTIONS[name](*scalars), dtype)
        if not any(x.aval.shape for x in (*equation.invars, *equation.outvars)):
            return _make_scalar_node(operation.bind_operands(scalars)[0], dtype)
    if name == "convert_element_type" and equation.invars[0].aval.dtype == dtype:
        return operands[0]
    if name == "select_n" and operands[0].scalar is not None:
        return operands[1 + int(operands[0].scalar)]
    # Code may leave out a term whose coefficient is the Python number 0.
    for zero, other in zip(operands, operands[::-1]) if name in ("add", "mul") else ():
        if zero.scalar is not None and zero.scalar == 0:
            return other if name == "add" else zero
    return None


def _describe_operation(operation: Operation, operands: list[_Node]) -> tuple[str, list[_Node]]:
    """Return an operation's label and operands. Those of control flow are its bodies' outputs."""
    params, name = operation.equation.params, operation.name
    if name == "scan":
        label = f"scan {params['length']} {params['reverse']}"
        bodies = [(params["jaxpr"], operands)]
        operands = []
    elif name == "cond":
        label, bodies = name, [(branch, operands[1:]) for branch in params["branches"]]
        operands = operands[:1]
    elif name == "while":
        split, carry = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        condition = params["cond_jaxpr"], operands[:split] + operands[carry:]
        label, bodies = name, [condition, (params["body_jaxpr"], operands[split:])]
        operands = operands[carry:]
    else:
        described = {key: value for key, value in params.items() if key != "weak_type"}
        return re.sub(r" at 0x\w+", "", f"{name} {described}"), operands
    for body, inputs in bodies:
        operands += _build_graph(FlatJaxpr.from_jaxpr(*split_closed_jaxpr(body)), inputs)
    return label, operands
