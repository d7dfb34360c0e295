"""Every public optimizer, a user-defined one, and the training loops of the tests."""

import functools
import re
import types
from pathlib import Path

import jax
import numpy as np
import optax

import gradtransforms as gt

PAGE = (Path(__file__).parents[1] / "docs" / "rules.md").read_text(encoding="utf-8")
# The manual's own code is what is tested. It runs in this module, where pickle looks for it.
for sample in re.findall(r"^```python\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE):
    if re.search(r"^class ", sample, re.MULTILINE):
        exec(sample, globals())
MANUAL = types.SimpleNamespace(**globals())

# Each takes a learning rate. The hyperparameters enable every slot of the optimizer.
OPTIMIZERS = {
    "sgd": functools.partial(gt.sgd, momentum=0.5),
    "adagrad": gt.adagrad,
    "rmsprop": functools.partial(gt.rmsprop, centered=True, momentum=0.5),
    "adam": gt.adam,
    "adamw": functools.partial(gt.adamw, nesterov=True, weight_decay=0.01),
    "sign_sgd": gt.sign_sgd,
    "lion": gt.lion,
    "muon": gt.muon,
    "soap": gt.soap,
    "steepest_descent": functools.partial(
        gt.steepest_descent, norm=gt.norms.Lp(3), momentum=0.5, normalize=True
    ),
    "user_rule": MANUAL.adamax,
}
EXAMPLES = {
    "cautious": MANUAL.cautious_adamw,
    "lamb": MANUAL.lamb,
    "adafactor": lambda learning_rate, weight_decay=None, mask=None: MANUAL.adafactor(
        learning_rate, weight_decay, mask, min_size=2
    ),
    "prodigy": functools.partial(MANUAL.prodigy, d0=1.0),
    "schedule_free": MANUAL.schedule_free_adamw,
}
LINKS = {
    "trace": functools.partial(gt.trace, decay=0.5),
    "scale_by_rss": gt.scale_by_rss,
    "scale_by_rms": gt.scale_by_rms,
    "scale_by_adam": gt.scale_by_adam,
}


def sample_tree(seed, *leading, dtype=np.float32, rows=2):
    """Return a matrix and a vector, as NumPy arrays. One pair of shapes keeps compiling short."""
    rng = np.random.default_rng(seed)

    def sample_array(*shape):
        real, imaginary = rng.normal(size=(2, *leading, *shape))
        return (real + 1j * imaginary if np.dtype(dtype).kind == "c" else real).astype(dtype)

    return {"w": sample_array(rows, 2), "b": sample_array(2)}


def unstack_tree(tree):
    leaves, structure = jax.tree.flatten(tree)
    return [structure.unflatten(row) for row in zip(*leaves)]


def apply_step(tx, params, state, grads, **extra):
    updates, state = tx.update(grads, state, params=params, **extra)
    return optax.apply_updates(params, updates), state


def run_eagerly(tx, params, gradients, state=None, step=apply_step):
    """Return the parameters and state after a step on each of the stacked `gradients`."""
    state = tx.init(params) if state is None else state
    for grads in unstack_tree(gradients):
        params, state = step(tx, params, state, grads)
    return params, state


def run_scanned(tx, params, gradients):
    def scan_step(carry, grads):
        return apply_step(tx, *carry, grads), None

    return jax.lax.scan(scan_step, (params, tx.init(params)), gradients)[0]


@jax.jit
def compute_updates(tx, gradients):
    """Return the update for each of the stacked `gradients`, and each state, with no parameters."""

    def scan_step(state, grads):
        updates, state = tx.update(grads, state)
        return state, (updates, state)

    return jax.lax.scan(scan_step, tx.init(gradients[0]), gradients)[1]


@functools.partial(jax.jit, static_argnames=("loss", "steps"))
def run_descent(tx, loss, params, steps):
    """Return the parameters after each step on `loss`, and each state."""

    def scan_step(carry, _):
        carry = apply_step(tx, *carry, jax.grad(loss)(carry[0]))
        return carry, carry

    return jax.lax.scan(scan_step, (params, tx.init(params)), length=steps)[1]


@jax.jit
def compute_first_update(tx, grads):
    return tx.update(grads, tx.init(grads))[0]


def assert_close(actual, expected, rtol=1e-5, atol=1e-6):
    def assert_leaf_close(x, y):
        x, y = (np.asarray(z).astype(np.complex128) for z in (x, y))
        np.testing.assert_allclose(x, y, rtol, atol, equal_nan=False)

    jax.tree.map(assert_leaf_close, actual, expected)


def assert_same(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    assert_close(actual, expected, rtol=0, atol=0)
