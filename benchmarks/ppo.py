"""The manual's PPO recipe as a workload, and its hand-written sweeps."""

import dataclasses
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import gradtransforms as gt
from benchmarks.handwritten import Handwritten
from gradtransforms.data import keys

RECIPES = Path(__file__).parent.parent / "docs" / "recipes.md"


def build_algorithm(width, environment_count):
    """Execute the manual's samples from its heading "Algorithms" to the one that defines `ppo`."""
    text = RECIPES.read_text(encoding="utf-8").split("\n## Algorithms\n")[1]
    samples = iter(re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE))
    namespace = {"gt": gt, "jax": jax, "jnp": jnp, "np": np, "optax": optax}
    while "ppo" not in namespace:
        exec(compile(next(samples), RECIPES.name, "exec"), namespace)
    recipe = namespace["ppo"]

    def init(key, learning_rate):
        return recipe.init(key, learning_rate, width, environment_count)

    return dataclasses.replace(recipe, init=init)


def make_trials(count):
    return {
        "learning_rate": np.geomspace(1e-4, 5e-3, count),
        "entropy_weight": np.resize([0.03, 0.003], count),
    }


class HandwrittenPPO(Handwritten):
    """`Handwritten`'s forms around PPO's step. `jit(vmap(scan))` is the usual `jit(vmap(train))`.

    A row of `rates` is a trial's learning rate and entropy weight. A row of `rows` is a step's
    index and then the data of the key that `gt.sweep` gives it, computed before the timing starts.
    """

    def __init__(self, algorithm, trials, seed_count, steps):
        def make_row(seed, step):
            key = keys.make_step_key(seed, keys.STEP, step)
            return jnp.append(jnp.uint32(step), jax.random.key_data(key))

        self.algorithm, self.steps, self.data = algorithm, steps, None
        self.rates = jnp.column_stack([trials["learning_rate"], trials["entropy_weight"]])
        self.seeds = jnp.arange(seed_count)
        make_rows = jax.jit(jax.vmap(jax.vmap(make_row, (None, 0)), (0, None)))
        self.rows = jax.block_until_ready(make_rows(self.seeds, jnp.arange(steps)))

    def start_run(self, rate, seed):
        train_state = self.algorithm.init(jax.random.key(seed), rate[0])
        # A weakly typed leaf would compile the step of a Python loop a second time.
        return jax.tree.map(lambda x: x.astype(x.dtype), (train_state, seed))

    def take_step(self, rate, carry, rows, data):
        (train_state, seed), key = carry, jax.random.wrap_key_data(rows[1:])
        train_state, metrics = self.algorithm.step(
            train_state, None, key, rows[0], self.steps, *rate
        )
        return (train_state, seed), metrics["loss"]

    def evaluate_run(self, carry):
        train_state, seed = carry
        key = keys.make_step_key(seed, keys.EVALUATION, 0)
        return self.algorithm.evaluate(train_state, key)["return"]
