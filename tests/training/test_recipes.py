"""The manual's recipes for an `Algorithm` run as written, and equal their plain loops.

Each recipe's sweep is in one test, so that only one pytest worker runs it.
"""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from manual_samples import ALGORITHMS_HEADING, RECIPES, SAMPLE

import gradtransforms as gt

PPO, GAN, PINN = "PPO on CartPole", "A GAN", "Adam, then L-BFGS"
STEP_STREAM, DATA_STREAM = 2**31 - 2, 2**31 - 1


@pytest.fixture(autouse=True)
def use_one_device():
    """Compilation takes most of these tests' time, and is repeated for each device."""
    with jax.default_device(jax.devices()[0]):
        yield


@pytest.fixture(params=[None, pytest.param(4, marks=pytest.mark.slow)], ids=["default", "vmap"])
def batch_width(request, set_batch_config):
    """Train with the batch width that the sweep selects, and with four runs in each vmap."""
    if request.param:
        set_batch_config(request.param)


def read_sections():
    """Return the samples that the recipes share, and each recipe's samples by its heading."""
    before, algorithms = RECIPES.read_text(encoding="utf-8").split(ALGORITHMS_HEADING)
    shared, *parts = re.split(r"^##+ (.*)\n", algorithms, flags=re.MULTILINE)
    imports = SAMPLE.findall(before)[0]
    return [imports, *SAMPLE.findall(shared)], dict(
        zip(parts[::2], map(SAMPLE.findall, parts[1::2]))
    )


def run_recipe(heading, with_sweep=True):
    """Execute a recipe's samples, of which the last is its sweep, and return their globals."""
    shared, recipes = read_sections()
    namespace = {"__name__": "__main__"}
    for sample in shared + recipes[heading][: None if with_sweep else -1]:
        exec(compile(sample, RECIPES.name, "exec"), namespace)
    return namespace


def derive_key(stream, step):
    return jax.random.fold_in(jax.random.fold_in(jax.random.key(0), stream), step)


def run_plain_loop(init, step_function, step_count, metric):
    """Return seed 0's last train state, and `metric` at each step."""
    train_state, values = jax.jit(init)(jax.random.key(0)), []
    # A weakly typed leaf would compile the step a second time.
    train_state = jax.tree.map(np.asarray, train_state)
    step_function = jax.jit(step_function)
    for step in range(step_count):
        train_state, metrics = step_function(train_state, step)
        values.append(metrics[metric])
    return train_state, np.array(values)


def test_every_recipe_with_samples_has_a_test():
    recipes = read_sections()[1]
    assert [heading for heading, samples in recipes.items() if samples] == [PPO, GAN, PINN]


def test_ppo_solves_cartpole_and_equals_its_plain_loop(batch_width):
    recipe = run_recipe(PPO)
    ppo, result = recipe["ppo"], recipe["ppo_result"]
    best, step_count = result.best, result.loss.shape[-1]

    def step_function(train_state, step):
        key = derive_key(STEP_STREAM, step)
        return ppo.step(train_state, None, key, step, step_count, **best.hyperparams)

    init = functools.partial(ppo.init, learning_rate=best.hyperparams["learning_rate"])
    train_state, losses = run_plain_loop(init, step_function, step_count, "loss")
    # Rounding eventually changes a sampled action, after which the rollouts differ.
    np.testing.assert_allclose(result.loss[best.trial, 0, :4], losses[:4], rtol=1e-3, atol=1e-4)
    evaluate, unseen_key = jax.jit(ppo.evaluate), jax.random.key(123)
    assert evaluate(best.train_state, unseen_key)["return"] >= 475
    assert evaluate(train_state, unseen_key)["return"] >= 300
    assert result.score.min() < 400


def test_advantages_equal_their_definition_and_stop_at_the_end_of_an_episode():
    estimate_advantages = run_recipe(PPO, with_sweep=False)["estimate_advantages"]
    rewards, values = np.float32([1, 2, 3, 4]), np.float32([5, 6, 7, 8, 9])
    done = np.array([False, True, False, False])
    errors = [1 + 0.9 * 6 - 5, 2 - 6, 3 + 0.9 * 8 - 7, 4 + 0.9 * 9 - 8]
    expected = [errors[0] + 0.45 * errors[1], errors[1], errors[2] + 0.45 * errors[3], errors[3]]
    advantages = jax.jit(estimate_advantages)(rewards, done, values, 0.9, 0.5)
    np.testing.assert_allclose(advantages, expected, rtol=1e-5)


def test_the_gan_equals_its_plain_loop(batch_width):
    recipe = run_recipe(GAN)
    gan, result = recipe["gan"], recipe["gan_result"]
    best, curves = result.best, result.training["critic loss"]
    step_count = curves.shape[-1]

    def step_function(train_state, step):
        batch, key = gan.data(derive_key(DATA_STREAM, step), step), derive_key(STEP_STREAM, step)
        return gan.step(train_state, batch, key, step, step_count, **best.hyperparams)

    init = functools.partial(gan.init, **best.hyperparams)
    train_state, losses = run_plain_loop(init, step_function, step_count, "critic loss")
    # Adversarial training amplifies rounding, so only the first steps agree closely.
    np.testing.assert_allclose(curves[best.trial, 0, :3], losses[:3], rtol=1e-3, atol=1e-4)
    distance = jax.jit(gan.evaluate)(train_state, jax.random.key(123))["energy distance"]
    assert max(best.score, distance) < 0.05
    update_counts = {name: state[0].count for name, (_, state) in best.train_state.items()}
    assert update_counts == {"generator": step_count, "critic": 5 * step_count}


def test_adam_then_lbfgs_equals_its_plain_loop(batch_width):
    recipe = run_recipe(PINN)
    pinn, result = recipe["pinn"], recipe["pinn_result"]
    best = result.best
    curve = result.loss[best.trial, 0]

    def step_function(train_state, step):
        return pinn.step(train_state, None, step, **best.hyperparams)

    init = functools.partial(pinn.init, **best.hyperparams)
    _, losses = run_plain_loop(init, step_function, len(curve), "loss")
    # The line search amplifies rounding, so only Adam's steps and the next few agree closely.
    np.testing.assert_allclose(curve[:303], losses[:303], rtol=1e-2)
    assert max(curve[-1], losses[-1]) < losses[300] / 100
    _, adam_state, lbfgs_state = best.train_state
    assert (adam_state[0].count, lbfgs_state[0].count) == (300, len(curve) - 300)


def test_a_cond_on_the_step_runs_one_branch_under_vmap(set_batch_config):
    set_batch_config(4)
    switch_steps, late_steps = [3, 5], set()

    def step_function(x, batch, step, rate, switch_step):
        def run_late_branch():
            jax.debug.callback(lambda step: late_steps.add((switch_step, int(step))), step)
            return x * rate

        return jax.lax.cond(step < switch_step, lambda: x + rate, run_late_branch), {"loss": x}

    algorithm = gt.Algorithm(lambda key: jnp.ones(()), step_function)
    trials = gt.grid(rate=[0.1, 0.2, 0.3, 0.4], switch_step=switch_steps)
    gt.sweep(algorithm, trials=trials, steps=6, static=["switch_step"])
    assert late_steps == {(first, step) for first in switch_steps for step in range(first, 6)}
