"""Derives random keys from a seed. Stored sweeps resume with these, so they must not change."""

import jax
from jax.typing import ArrayLike

# These are large so that they cannot collide with a split of `init`'s key.
DATA, STEP, EVALUATION = 2**31 - 1, 2**31 - 2, 2**31 - 3


def make_step_key(seed: ArrayLike, purpose: int, step: ArrayLike) -> jax.Array:
    return jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), purpose), step)
