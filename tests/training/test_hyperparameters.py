"""A hyperparameter is what the table says, in every function that names it."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from regression import PARABOLA

import gradtransforms as gt


def sum_squares(weights, batch=None):
    return jnp.sum(weights**2) / 2


def init_with_default(key, width=16):
    return jnp.ones(width)


def make_scaled_sgd(learning_rate, width):
    return gt.sgd(learning_rate / width)


def test_a_name_that_has_a_default_on_one_side_is_refused_with_both_sides_named():
    task, message = gt.Task(init_with_default, sum_squares), "`width`.*optimizer and of init"
    with pytest.raises(ValueError, match=message):
        gt.sweep(task, make_scaled_sgd, gt.grid(learning_rate=1.0, width=[16, 64]), steps=1)
    task = gt.Task(lambda key, width: jnp.ones(width), sum_squares)
    with pytest.raises(ValueError, match=message):
        optimizer = lambda rate, width=16: make_scaled_sgd(rate, width)  # noqa: E731
        gt.tune(task, steps=4, optimizers=[optimizer], settings={"width": [2, 4]})


def test_a_name_that_both_sides_require_goes_to_both():
    task = gt.Task(lambda key, width: jnp.ones(width), sum_squares)
    result = gt.sweep(task, make_scaled_sgd, gt.grid(learning_rate=1.0, width=[2, 4]), steps=1)
    assert result.score == pytest.approx([2 * 0.5**2 / 2, 4 * 0.75**2 / 2])


@pytest.mark.parametrize("wrap", [lambda function: function, jax.jit])
def test_a_bound_argument_stays_bound(wrap):
    def compute_loss(theta, batch, l2):
        return (theta - 1.3) ** 2 + l2 * theta**2

    evaluate = wrap(functools.partial(lambda theta, l2: (theta - 1) ** 2 + l2 * theta**2, l2=0.0))
    task = gt.Task(lambda key: 0.0, compute_loss, None, evaluate)
    result = gt.sweep(task, gt.sgd(0.2), {"l2": [0.0, 0.3]}, steps=50)
    assert result.score == pytest.approx([0.09, 0], abs=1e-5)


def test_binding_says_which_side_a_shared_name_is_for():
    task = gt.Task(PARABOLA.init, lambda theta, batch, weight_decay: weight_decay * theta**2)
    trials = {"learning_rate": [0.1], "weight_decay": [0.5]}
    optimizer = functools.partial(gt.sgd, weight_decay=None)
    assert gt.sweep(task, optimizer, trials, steps=1).best.params == pytest.approx(1.8)
    with pytest.raises(TypeError, match="`weight_decay`.*bound by functools.partial"):
        gt.sweep(PARABOLA, optimizer, trials, steps=1)


def make_schedule_for_floats(learning_rate):
    is_float = isinstance(learning_rate, float)
    return optax.sgd(optax.linear_schedule(learning_rate, 0, 4) if is_float else learning_rate)


@pytest.mark.parametrize(
    "make_optimizer",
    [
        make_schedule_for_floats,
        lambda learning_rate: gt.sgd(
            {"0.1": 0.5, "0.3": 0.7}.get(str(learning_rate), learning_rate)
        ),
        lambda learning_rate: gt.sgd(learning_rate * (2 if np.isscalar(learning_rate) else 1)),
        lambda learning_rate: gt.sgd(
            (jnp.sin if type(learning_rate) is float else jnp.cos)(learning_rate)
        ),
    ],
)
def test_an_optimizer_that_tests_a_type_gets_the_python_value(make_optimizer):
    result = gt.sweep(PARABOLA, make_optimizer, {"learning_rate": [0.1, 0.3]}, steps=4)
    for rate, score in zip([0.1, 0.3], result.score):
        theta, tx = jnp.float32(2), make_optimizer(rate)
        opt_state = tx.init(theta)
        for _ in range(4):
            update, opt_state = tx.update(theta, opt_state, theta)
            theta += update
        assert score == pytest.approx(float(theta) ** 2 / 2, rel=1e-4)


def test_a_type_test_inside_a_loop_of_the_loss_gets_the_python_value():
    def compute_loss(theta, batch, scale):
        activation = jnp.sin if isinstance(scale, float) else jnp.cos
        return jax.lax.scan(lambda x, _: (activation(scale * x), None), theta, length=2)[0]

    task = gt.Task(PARABOLA.init, compute_loss, None, PARABOLA.evaluate)
    result = gt.sweep(task, gt.sgd(0.1), {"scale": [0.5, 0.7]}, steps=1)
    assert result.loss.ravel() == pytest.approx([np.sin(x * np.sin(2 * x)) for x in (0.5, 0.7)])


def compute_noisy_loss(weights, batch, key, scale):
    def apply_layer(hidden, layer):
        is_kept = jax.random.bernoulli(key, 1 - scale, hidden.shape)
        return jnp.tanh(hidden @ layer) * is_kept / (1 - scale), None

    hidden = jax.lax.scan(apply_layer, jnp.ones(3), jnp.stack([weights] * 2))[0]
    return jax.lax.cond(hidden[0] > 0, lambda: scale * hidden.sum(), lambda: hidden.sum())


@pytest.mark.parametrize(
    "make_optimizer",
    [
        lambda x: optax.adamw(optax.linear_schedule(x, x / 10, 5), b2=1 - x, weight_decay=x),
        lambda x: optax.chain(optax.clip_by_global_norm(x), gt.adamw(x, b1=x, weight_decay=x)),
        lambda x, steps: gt.muon(gt.warmup_cosine(x, 2, steps), beta=x),
        lambda x: gt.soap(x, b2=x),
        lambda x: optax.MultiSteps(optax.sgd(x, momentum=x), 2),
    ],
)
def test_ordinary_code_is_still_traced(make_optimizer):
    """More than 256 values that cannot be traced would be refused."""
    task = gt.Task(lambda key: jnp.eye(3), compute_noisy_loss, None, sum_squares)
    values = np.linspace(0.01, 0.5, 300)
    result = gt.sweep(task, make_optimizer, {"x": values, "scale": values}, steps=3, maximize=False)
    assert len(set(result.score)) > 100


def test_a_function_that_alternates_between_primitives_is_impure():
    functions = itertools.cycle([jnp.sin, jnp.cos])
    with pytest.raises(ValueError, match="evaluate is not pure"):
        task = gt.Task(PARABOLA.init, PARABOLA.loss, None, lambda x: next(functions)(x))
        gt.sweep(task, gt.sgd(0.1), steps=1)


@pytest.mark.parametrize("static", [[], ["size"]])
def test_a_column_of_integers_and_floats_keeps_both_types(static, tmp_path):
    def compute_loss(theta, batch, size):
        return 0 * theta + (size if isinstance(size, int) else 100 * size)

    task = gt.Task(PARABOLA.init, compute_loss, None, PARABOLA.evaluate)
    result = gt.sweep(task, gt.sgd(0.1), gt.grid(size=[2, 0.5]), steps=1, static=static)
    result = result.extend({"size": [2.0]})
    assert result.loss.ravel().tolist() == [2, 50, 200]
    result.save(tmp_path)
    assert repr(gt.load(tmp_path).best.hyperparams["size"]) == "2"
    assert result.trials["size"].dtype == float


def test_oversized_requests_are_refused_before_they_are_read():
    rates = {"learning_rate": np.broadcast_to(0.1, 10**10)}
    with pytest.raises(ValueError, match="at most 1,000,000 runs.*10,000,000,000 trials"):
        gt.sweep(PARABOLA, gt.sgd, rates, steps=1)
    with pytest.raises(ValueError, match="at most 1,000,000 runs.*seeds=5,000"):
        gt.sweep(PARABOLA, gt.sgd, {"learning_rate": np.ones(300)}, steps=1, seeds=5000)
    with pytest.raises(ValueError, match="seeds.*at most 10,000"):
        gt.sweep(PARABOLA, gt.sgd(0.1), steps=100, seeds=10**6)
    with pytest.raises(TypeError, match="steps is one count.*one length"):
        gt.sweep(PARABOLA, gt.sgd(0.1), steps=[10, 20])
