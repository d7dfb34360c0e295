"""A jaxpr as one list of operations on numbered values, with nested calls inlined."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, Literal

_CALL_PRIMITIVES = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2"}


class Operation(NamedTuple):
    equation: JaxprEqn
    inputs: list[int]
    outputs: list[int]
    function: Callable[..., list[Any]] | None = None
    """If given, it is called in place of the equation's primitive."""

    @property
    def name(self) -> str:
        return self.equation.primitive.name

    def bind_operands(self, operands: Sequence[Any]) -> list[Any]:
        if self.function is not None:
            return self.function(*operands)
        primitive = self.equation.primitive
        with self.equation.ctx.manager:
            results = primitive.bind(*operands, **primitive.get_bind_params(self.equation.params))
        return list(results) if primitive.multiple_results else [results]


@dataclasses.dataclass
class FlatJaxpr:
    """Values are numbered in order of definition, so two traces of one function align by index."""

    operations: list[Operation] = dataclasses.field(default_factory=list)
    avals: list[Any] = dataclasses.field(default_factory=list)
    constants: dict[int, Any] = dataclasses.field(default_factory=dict)
    inputs: list[int] = dataclasses.field(default_factory=list)
    outputs: list[int] = dataclasses.field(default_factory=list)

    @classmethod
    def from_jaxpr(cls, jaxpr: Jaxpr, constants: Sequence[Any] = ()) -> Self:
        """Flatten `jaxpr`, and drop the operations on which no output depends."""
        flat = cls()
        flat.inputs = [flat.add_value(variable.aval) for variable in jaxpr.invars]
        flat.outputs = flat._inline_jaxpr(jaxpr, constants, flat.inputs)
        flat.operations = [flat.operations[i] for i in flat.find_dependencies(flat.outputs)]
        return flat

    def add_value(self, aval: Any) -> int:
        self.avals.append(aval)
        return len(self.avals) - 1

    def _add_constant(self, aval: Any, value: Any) -> int:
        self.constants[index := self.add_value(aval)] = value
        return index

    def _inline_jaxpr(self, jaxpr: Jaxpr, constants: Sequence[Any], inputs: list[int]) -> list[int]:
        indices = dict(zip(jaxpr.invars, inputs, strict=True))
        for variable, value in zip(jaxpr.constvars, constants, strict=True):
            indices[variable] = self._add_constant(variable.aval, value)

        def get_index(atom: Any) -> int:
            is_literal = isinstance(atom, Literal)
            return self._add_constant(atom.aval, atom.val) if is_literal else indices[atom]

        for equation in jaxpr.eqns:
            operands = list(map(get_index, equation.invars))
            if equation.primitive.name in _CALL_PRIMITIVES:
                callee = equation.params.get("jaxpr") or equation.params["call_jaxpr"]
                results = self._inline_jaxpr(*split_closed_jaxpr(callee), operands)
            else:
                results = [self.add_value(variable.aval) for variable in equation.outvars]
                # A Ref that may be written is an output too, so that later reads depend on this.
                refs = [i for i in operands if self.is_ref(i) and equation.primitive.name != "get"]
                self.operations.append(Operation(equation, operands, results + refs))
            indices.update(zip(equation.outvars, results))
        return list(map(get_index, jaxpr.outvars))

    def get_shape(self, index: int) -> tuple[int, ...]:
        return getattr(self.avals[index], "shape", ())

    def is_ref(self, index: int) -> bool:
        return isinstance(self.avals[index], jax.ref.AbstractRef)

    def has_dtype(self, index: int, category: type) -> bool:
        dtype: Any = getattr(self.avals[index], "dtype", bool)
        return jax.dtypes.issubdtype(dtype, category)

    def find_dependencies(self, targets: Iterable[int], known: Iterable[int] = ()) -> list[int]:
        """Return the indices, in order, of the operations that compute `targets` from `known`."""
        available = set(known)
        required, indices = set(targets) - available, []
        for index in reversed(range(len(self.operations))):
            operation = self.operations[index]
            if required.intersection(operation.outputs):
                required.update(set(operation.inputs) - available)
                indices.append(index)
        return indices[::-1]

    def find_dependents(self, sources: Iterable[int], floats_only: bool = False) -> set[int]:
        """Return `sources` and the values that are computed from them."""
        dependent = set(sources)
        for operation in self.operations:
            if dependent.intersection(operation.inputs):
                outputs = operation.outputs
                dependent.update(
                    i for i in outputs if not floats_only or self.has_dtype(i, jnp.inexact)
                )
        return dependent

    def compute_outputs(self, known: Mapping[int, Any]) -> list[Any]:
        values = self.compute_values(known, self.outputs)
        return [values[index] for index in self.outputs]

    def compute_values(self, known: Mapping[int, Any], targets: Sequence[int]) -> dict[int, Any]:
        """Return `known` and the constants, extended by every value that `targets` depend on."""
        values = self.constants | dict(known)
        for index in self.find_dependencies(targets, known):
            operation = self.operations[index]
            results = operation.bind_operands([values[i] for i in operation.inputs])
            values.update((i, x) for i, x in zip(operation.outputs, results) if i not in known)
        return values


def split_closed_jaxpr(jaxpr: Any) -> tuple[Jaxpr, Sequence[Any]]:
    """Return the open jaxpr and the constants of an equation's parameter, which may be either."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def trace_flat_jaxpr(function: Callable[..., Any], *arguments: Any) -> tuple[FlatJaxpr, Any]:
    """Return the flat jaxpr of `function`, and the tree structure of its result."""
    # A new function object, since JAX would reuse a trace whose closure has changed.
    closed, result = jax.make_jaxpr(lambda *x: function(*x), return_shape=True)(*arguments)
    return FlatJaxpr.from_jaxpr(closed.jaxpr, closed.consts), jax.tree.structure(result)
