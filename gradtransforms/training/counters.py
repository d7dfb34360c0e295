"""Runs an optimizer alone, on small placeholder parameters, to see what it does at a given step."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from gradtransforms.core.precision import get_compute_dtype
from gradtransforms.tracing.compiler_options import get_cpu_compiler_options
from gradtransforms.training.optimizer_calls import call_update, has_lookahead, init_optimizer
from gradtransforms.training.tree_spec import TreeSpec

_MAX_AXIS_SIZE = 4
_MAX_IDLE_STEPS = 1024
"""No optimizer is expected to accumulate more gradients than this for one update."""


def make_small_params(optimizer: Any, spec: TreeSpec) -> Callable[[], Any]:
    """Return a function that builds parameters of this spec, smaller if `optimizer` allows it."""

    def make_params(max_size: float) -> Any:
        leaves = [
            jnp.ones([int(min(size, max_size)) for size in x.shape], get_compute_dtype(x.dtype))
            if jnp.issubdtype(x.dtype, jnp.number)
            else None
            for x in spec.types
        ]
        return spec.fill_leaves(leaves, with_static=False)

    def take_step() -> Any:
        params = make_params(_MAX_AXIS_SIZE)
        return compute_update(optimizer, params, init_optimizer(optimizer, params))

    try:
        jax.eval_shape(take_step)
    except Exception:  # it depends on the sizes of the leaves, in any way that user code can
        return functools.partial(make_params, jnp.inf)
    return functools.partial(make_params, _MAX_AXIS_SIZE)


def compute_update(optimizer: Any, params: Any, opt_state: Any) -> tuple[Any, Any]:
    """Return the updates and the next state, with the parameters as gradients."""
    value = jnp.zeros(())
    extra = {"value": value, "grad": params, "value_fn": lambda _: value}
    extra |= {"obj_fn": lambda _: value, "grad_fn": lambda *_: params}
    weights = optax.LookaheadParams.init_synced(params) if has_lookahead(opt_state) else params
    return call_update(optimizer, params, opt_state, weights, **extra)


def advance_counters(optimizer: Any, params: Any, step_count: jax.Array) -> Any:
    """Return the initial state, with each integer scalar as it is after `step_count` updates."""
    initial, structure = jax.tree.flatten(init_optimizer(optimizer, params))
    indices = [i for i, x in enumerate(initial) if is_counter(x)]

    def merge_counters(counters: list[jax.Array]) -> Any:
        replaced = dict(zip(indices, counters))
        return jax.tree.unflatten(structure, [replaced.get(i, x) for i, x in enumerate(initial)])

    def loop_body(_: jax.Array, counters: list[jax.Array]) -> list[jax.Array]:
        leaves = jax.tree.leaves(compute_update(optimizer, params, merge_counters(counters))[1])
        return [leaves[index] for index in indices]

    counters = [initial[index] for index in indices]
    return merge_counters(jax.lax.fori_loop(0, step_count, loop_body, counters))


def is_counter(x: Any) -> bool:
    return hasattr(x, "dtype") and not x.shape and jnp.issubdtype(x.dtype, jnp.signedinteger)


def compile_unoptimized(function: Callable[..., Any]) -> Callable[..., Any]:
    options = get_cpu_compiler_options(0) if jax.default_backend() == "cpu" else {}
    return jax.jit(function, compiler_options=options)


def count_effective_steps(optimizer: Any, spec: TreeSpec, step_count: int) -> int:
    """Return the step from which on every update is zero, or else `step_count`."""
    make_params = make_small_params(optimizer, spec)

    @compile_unoptimized
    def has_update_after(first_step: jax.Array) -> jax.Array:
        params = make_params()
        start = advance_counters(optimizer, params, first_step)

        def loop_body(carry: tuple[jax.Array, jax.Array, Any]) -> tuple[jax.Array, jax.Array, Any]:
            updates, opt_state = compute_update(optimizer, params, carry[2])
            has_update = jnp.array([jnp.any(x != 0) for x in jax.tree.leaves(updates)]).any()
            return carry[0] + 1, has_update, optax.tree.cast_like(opt_state, start)

        carry = jnp.int32(0), jnp.bool(False), start
        return jax.lax.while_loop(lambda x: (x[0] < _MAX_IDLE_STEPS) & ~x[1], loop_body, carry)[1]

    # In float32 a cosine reaches 0 slightly before its end.
    low, high = 0, step_count - 1 - step_count // 1000
    if has_update_after(high) or not has_update_after(low):
        return step_count
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if has_update_after(middle) else (low, middle)
    return high


def check_schedule_length(
    name: str, optimizer: Any, specs: Mapping[str, TreeSpec], step_count: int
) -> None:
    """Refuse an optimizer that was built for a shorter run, as `tune`'s `best.tx` may be."""
    if not any(map(is_counter, specs["opt_state"].types)):
        return
    if (length := count_effective_steps(optimizer, specs["params"], step_count)) < step_count - 1:
        raise ValueError(
            f"The schedule of {name} reaches 0 after {length} steps, but steps={step_count}, so "
            f"the last {step_count - length} would do nothing. Pass steps={length}, or a function "
            "that builds the optimizer from `steps`."
        )
