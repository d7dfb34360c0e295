"""The arrays of a gradient algorithm's run. Checkpoints store them under these names.

- `params`, `state` and `opt_state`, as in a training loop;
- `exact`, the float32 master weights, if some parameters are 16-bit;
- `evaluated`, the weights to score, if the optimizer names others than those it updates, or
  lookahead's slow weights;
- `average`, a moving average of the weights to score, if that is requested;
- `evaluated_state` and `average_state`, the model state that the loss gives for those weights, so
  that batch statistics match them.
"""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import PartitionSpec

from gradtransforms.core.precision import is_inexact, is_low_precision
from gradtransforms.training.interface import Arrays, Int, TreeSpecs
from gradtransforms.training.optimizer_calls import has_lookahead
from gradtransforms.training.tree_spec import ROOT_PATH

_AVERAGE_MEMORY = 17
"""Step t enters the average with weight 17 / (t + 17), so it spans about the last tenth."""


def select_model(arrays: Arrays, averaged: bool) -> Arrays:
    """Return the parameters that are scored, and their model state."""
    name = "average" if averaged else "evaluated"
    params = arrays[name] if averaged else arrays.get(name, arrays["params"])
    return {"params": params, "state": arrays.get(f"{name}_state", arrays["state"])}


def unflatten_run(arrays: Arrays, specs: TreeSpecs, averaged: bool) -> dict[str, Any]:
    """Return the trees of a `Run`."""
    trained = {k: specs[k].unflatten_tree(arrays[k]) for k in specs if k in arrays}
    scored = {k: specs[k].unflatten_tree(x) for k, x in select_model(arrays, averaged).items()}
    if has_lookahead(trained.get("opt_state")):
        slow = specs["params"].unflatten_tree(arrays["evaluated"])
        trained["params"] = optax.LookaheadParams(trained["params"], slow)
    return scored | {
        "opt_state": trained.get("opt_state"),
        "trained_params": trained["params"],
        "trained_state": trained["state"],
        "train_state": trained,
    }


def update_scored_weights(arrays: Arrays, scored: list[jax.Array], step: Int) -> Arrays:
    def update_average(old: jax.Array, new: jax.Array) -> jax.Array:
        if not is_inexact(old.dtype):
            return new
        weight = (_AVERAGE_MEMORY / (jnp.float32(step) + _AVERAGE_MEMORY)).astype(old.dtype)
        return jnp.where(new == old, old, old + weight * (new - old))  # an infinite mask is kept

    updates = {"evaluated": lambda old, new: new.astype(old.dtype), "average": update_average}
    return {k: list(map(update, arrays[k], scored)) for k, update in updates.items() if k in arrays}


def upcast_like(opt_state: Any, wide_types: Any) -> Any:
    """Upcast the state that an optimizer made 16-bit only because the parameters are."""
    dtypes = {path: x.dtype for path, x in jax.tree.leaves_with_path(wide_types)}

    def upcast_leaf(path: jax.tree_util.KeyPath, x: Any) -> Any:
        is_16_bit = hasattr(x, "dtype") and is_low_precision(x.dtype)
        return x.astype(dtypes.get(path, x.dtype)) if is_16_bit else x

    return jax.tree.map_with_path(upcast_leaf, opt_state)


def reset_parameters(initial: Arrays, trained: Arrays) -> Arrays:
    """Return the initial weights with the trained model state, which may weight a penalty."""
    return initial | {k: x for k, x in trained.items() if k.endswith("state") and k != "opt_state"}


def interpolate_parameters(fraction: float, initial: Arrays, trained: Arrays) -> Arrays:
    def interpolate_leaf(first: jax.Array, last: jax.Array) -> jax.Array:
        moved = jnp.where(first == last, first, first + fraction * (last - first))
        return jax.device_put(moved, first.sharding) if is_inexact(first.dtype) else first

    name = "evaluated" if "evaluated" in initial else "params"
    return initial | {name: list(map(interpolate_leaf, initial[name], trained[name]))}


def infer_partition_specs(types: Arrays, specs: TreeSpecs, model_specs: Arrays) -> Arrays:
    """Shard each array of optimizer state as the parameter whose path and shape it has."""
    params, opt_state = specs["params"], specs["opt_state"]
    by_path = {
        (path.removeprefix(ROOT_PATH), x.shape): spec
        for path, x, spec in zip(params.paths, params.types, model_specs["params"])
    }

    def find_spec(path: str, x: jax.ShapeDtypeStruct) -> PartitionSpec:
        suffixes = ((path[i:], x.shape) for i in range(len(path) + 1))
        return next((by_path[key] for key in suffixes if key in by_path), PartitionSpec())

    inferred = {k: model_specs["state" if k.endswith("state") else "params"] for k in types}
    return inferred | {"opt_state": list(map(find_spec, opt_state.paths, opt_state.types))}
