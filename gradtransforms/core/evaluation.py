"""The weights to evaluate, for optimizers that take gradients at a different point."""

import functools
from collections.abc import Callable

import chex
import jax
import jax.numpy as jnp
import optax

from gradtransforms.core.precision import get_compute_dtype, get_dtype, is_inexact
from gradtransforms.core.tree_paths import flatten_by_path


def weights_to_evaluate(opt_state: optax.OptState, params: optax.Params) -> optax.Params:
    """The weights to score, save and serve. For most optimizers they are `params` itself.

    They differ for `optax.contrib.schedule_free`, for `optax.contrib.sam` between two
    synchronizations, and for a rule with the slot `eval_offset`, at any depth in chains, wrappers
    and partitions. Continue training from `params`.

    >>> tx, params = optax.contrib.schedule_free_sgd(0.5), jnp.zeros(())
    >>> state = tx.init(params)
    >>> for _ in range(3):
    ...     updates, state = tx.update(1.0, state, params)
    ...     params = optax.apply_updates(params, updates)
    >>> print(f"{params:.2f} {gt.weights_to_evaluate(state, params):.2f}")
    -1.05 -1.00
    """
    for node in jax.tree.leaves(opt_state, is_leaf=_defines_eval_weights):
        if isinstance(node, optax.contrib.ScheduleFreeState):
            average = functools.partial(_compute_schedule_free_average, node)
            params = _combine_with_state(params, node.z, average)
        elif isinstance(node, optax.contrib.SAMState):
            if node.cache is not None:  # opaque mode never exposes perturbed weights
                select = functools.partial(_select_synchronized_weight, node)
                params = _combine_with_state(params, node.cache, select)
            params = weights_to_evaluate(node.opt_state, params)
        elif _defines_eval_weights(node):
            params = _combine_with_state(params, node.eval_offset, jnp.add)
    return params


def _defines_eval_weights(node: object) -> bool:
    has_offset = isinstance(node, tuple) and "eval_offset" in getattr(node, "_fields", ())
    return has_offset or isinstance(node, optax.contrib.ScheduleFreeState | optax.contrib.SAMState)


def _select_synchronized_weight(
    state: optax.contrib.SAMState, param: jax.Array, cached: jax.Array
) -> jax.Array:
    """At a synchronization, `cached` still holds the weight of the previous one."""
    return jnp.where(jnp.asarray(state.steps_since_sync) == 0, param, cached)


def _compute_schedule_free_average(
    state: optax.contrib.ScheduleFreeState, param: jax.Array, z: jax.Array
) -> jax.Array:
    leaf_state = state._replace(z=z, b1=jnp.asarray(state.b1, jnp.finfo(param.dtype).dtype))
    return optax.contrib.schedule_free_eval_params(leaf_state, param)


def _combine_with_state(
    params: optax.Params, state: chex.ArrayTree, combine: Callable[..., jax.Array]
) -> optax.Params:
    """Apply `combine(param, leaf_state)`, in at least float32, to each leaf that has state."""
    weights = flatten_by_path(params)
    for path, leaf_state in flatten_by_path(state).items():
        if path not in weights or jnp.shape(leaf_state) != jnp.shape(weights[path]):
            raise ValueError(
                "opt_state does not have the parameters' structure, so the weights to "
                "evaluate cannot be found. Is it wrapped in something like optax.flatten?"
            )
        dtype = get_dtype(weights[path])
        if is_inexact(dtype):
            compute_dtype = get_compute_dtype(get_dtype(leaf_state), dtype)
            operands = (jnp.asarray(x, compute_dtype) for x in (weights[path], leaf_state))
            weights[path] = combine(*operands).astype(dtype)
    return jax.tree.unflatten(jax.tree.structure(params), weights.values())
