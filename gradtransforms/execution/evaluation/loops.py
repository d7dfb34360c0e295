"""One view of a `scan` or a `while` in a flat jaxpr, through which its body can be changed."""

import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import jaxprs_in_params

from gradtransforms.tracing.flat_jaxpr import FlatJaxpr, Operation, split_closed_jaxpr

type RunBody = Callable[[dict[int, Any], Sequence[Any]], list[Any]]
"""From the body's inputs by index and one item of each extra array, its outputs."""


class Loop:
    """The operands are constants, carry and xs. The outputs are carry and ys."""

    def __init__(self, flat: FlatJaxpr, operation: Operation) -> None:
        self._params = params = operation.equation.params
        self.body = body = _flatten_jaxpr(params.get("body_jaxpr") or params["jaxpr"])
        self.condition = _flatten_jaxpr(params["cond_jaxpr"]) if "cond_jaxpr" in params else None
        self.length: int = params.get("length", sys.maxsize)
        # The constants of a `while`'s condition precede those of its body.
        self._start = len(operation.inputs) - len(body.inputs)
        self._condition_inputs = operation.inputs[: self._start]
        self.outer_inputs = dict(zip(body.inputs, operation.inputs[self._start :]))

        def count_unstacked(pairs: Iterable[tuple[int, int]]) -> int:
            return sum(body.get_shape(inner) == flat.get_shape(outer) for inner, outer in pairs)

        xs_start = count_unstacked(self.outer_inputs.items())
        self._carry_count = count_unstacked(zip(body.outputs, operation.outputs))
        self.carry_inputs = body.inputs[xs_start - self._carry_count : xs_start]
        self.varying_inputs = body.inputs[xs_start - self._carry_count :]

    def find_dependent_values(self, sources: Iterable[int], floats_only: bool = False) -> set[int]:
        """Return the body's values that `sources` affect, in this iteration or a later one."""
        dependent, count = set(sources), -1
        while count < (count := len(dependent)):
            dependent = self.body.find_dependents(dependent, floats_only)
            dependent |= {i for i, j in zip(self.carry_inputs, self.body.outputs) if j in dependent}
        return dependent

    def is_adaptive(self, outer_values: set[int]) -> bool:
        """Whether the iteration count depends on any of `outer_values`."""
        if (condition := self.condition) is None:
            return False
        sources = [i for i, outer in self.outer_inputs.items() if outer in outer_values]
        dependent = self.find_dependent_values(sources)
        flags = [outer in outer_values for outer in self._condition_inputs]
        flags += [index in dependent for index in self.carry_inputs]
        inputs = {index for index, flag in zip(condition.inputs, flags) if flag}
        return condition.outputs[0] in condition.find_dependents(inputs)

    @property
    def is_batched(self) -> bool:
        """Whether it is a vmapped `while`, whose condition has one value for each row."""
        return bool(self.condition and self.condition.get_shape(self.condition.outputs[0]))

    def get_first_inputs(self, operands: Sequence[Any]) -> dict[int, Any]:
        inputs = dict(zip(self.body.inputs, operands[self._start :]))
        return inputs | {i: inputs[i][0] for i in self.varying_inputs[self._carry_count :]}

    def run_iterations(
        self,
        operands: Sequence[Any],
        run_body: RunBody,
        extras: Sequence[Any] = (),
        limit: int | None = None,
    ) -> tuple[list[Any], Any]:
        """Return the outputs and the iteration count. With `limit`, it is differentiable."""
        inputs = dict(zip(self.body.inputs, operands[self._start :]))
        varying = [inputs[index] for index in self.varying_inputs]
        state, xs = varying[: self._carry_count], varying[self._carry_count :]

        def run_step(state: list[Any], items: Any) -> tuple[list[Any], list[Any]]:
            known = inputs | dict(zip(self.varying_inputs, [*state, *items[0]]))
            results = run_body(known, items[1])
            return results[: self._carry_count], results[self._carry_count :]

        if (condition := self.condition) is None:
            length, reverse = limit or self.length, self._params["reverse"]
            if length < self.length:
                xs = [x[-length:] if reverse else x[:length] for x in xs]
            state, ys = jax.lax.scan(run_step, state, (xs, extras), length, reverse)
            if length < self.length:
                ys = [y[np.arange(self.length) % length] for y in ys]
            return [*state, *ys], length

        def is_running(carry: tuple[list[Any], Any]) -> Any:
            known = dict(zip(condition.inputs, [*operands[: self._start], *carry[0]]))
            return condition.compute_outputs(known)[0]

        def advance_carry(carry: tuple[list[Any], Any], items: Any = ()) -> tuple[list[Any], Any]:
            return run_step(carry[0], ((), items))[0], carry[1] + 1

        def advance_if_running(carry: Any, items: Any) -> tuple[Any, None]:
            return jax.lax.cond(
                is_running(carry), advance_carry, lambda x, _: x, carry, items
            ), None

        if limit is None:
            return jax.lax.while_loop(is_running, advance_carry, (state, 0))
        return jax.lax.scan(advance_if_running, (state, 0), extras, limit)[0]


def has_adaptive_loop(flat: FlatJaxpr, sources: Iterable[int]) -> bool:
    """Whether `sources` may affect the iteration count of a `while`, as in an ODE solver."""
    dependent = flat.find_dependents(sources)
    for operation in flat.operations:
        if dependent.isdisjoint(operation.inputs):
            continue
        is_original_while = operation.name == "while" and operation.function is None
        if is_original_while and Loop(flat, operation).is_adaptive(dependent):
            return True
        bodies = map(_flatten_jaxpr, jaxprs_in_params(operation.equation.params))
        if any(has_adaptive_loop(body, body.inputs) for body in bodies):
            return True
    return False


def _flatten_jaxpr(jaxpr: Any) -> FlatJaxpr:
    return FlatJaxpr.from_jaxpr(*split_closed_jaxpr(jaxpr))
