"""A linear regression, and its training in float64 NumPy."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

import gradtransforms as gt

random = np.random.default_rng(0)
X = random.normal(size=(50, 3)).astype(np.float32)
Y = (X @ [1.0, -2.0, 0.5] + 0.1 * random.normal(size=50)).astype(np.float32)
DATA = gt.minibatches((X, Y), 8)
PARABOLA = gt.problems.quadratic()


def init(key):
    return jax.random.uniform(key, (3,))


def loss(w, batch):
    return jnp.mean((batch[0] @ w - batch[1]) ** 2)


def create_task(data=DATA):
    return gt.Task(init, loss, data, lambda w: loss(w, (X, Y)))


def iter_batches(count, seed=0):
    return ((X[rows], Y[rows]) for rows in DATA.indices(seed, 0, count))


def run_numpy_sgd(rate, seed, step_count, data=None):
    """SGD's losses, final weights and final full loss."""
    w, losses = np.float64(init(jax.random.key(seed))), []
    for x, y in iter_batches(step_count, seed) if data is None else data:
        losses.append(np.mean((x @ w - y) ** 2))
        w = w - rate * 2 * x.T @ (x @ w - y) / len(x)
    return np.array(losses), w, np.mean((X @ w - Y) ** 2)


def assert_same_result(a, b, rtol=1e-5):
    np.testing.assert_array_equal(a.diverged, b.diverged)
    np.testing.assert_array_equal(a.pruned, b.pruned)
    is_finite = ~a.diverged
    np.testing.assert_allclose(a.loss[is_finite], b.loss[is_finite], rtol=rtol, atol=1e-6)
    np.testing.assert_allclose(a.score, b.score, rtol=rtol)
    for name in a.metrics:
        np.testing.assert_allclose(
            a.metrics[name][is_finite], b.metrics[name][is_finite], rtol=rtol
        )
    assert (a.best.trial, a.best.hyperparams) == (b.best.trial, b.best.hyperparams)
    jax.tree.map(
        lambda x, y: np.testing.assert_allclose(x, y, rtol=rtol), a.best.params, b.best.params
    )


def add_step_counter(task):
    """The task, and a list that grows by one for each step of each run. It cannot be cached."""
    calls = []

    def compute_loss(w, batch):
        jax.debug.callback(lambda _: calls.append(1), w)
        return task.loss(w, batch)

    return dataclasses.replace(task, loss=compute_loss), calls


def interrupt_after(count):
    """A callback that raises `KeyboardInterrupt` at evaluation number `count`."""
    remaining = iter(range(count - 1))

    def callback(*_):
        if next(remaining, None) is None:
            raise KeyboardInterrupt

    return callback
