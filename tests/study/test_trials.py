import itertools
import textwrap

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
import regression
from hypothesis import given
from hypothesis import strategies as st
from regression import PARABOLA, X, Y

import gradtransforms as gt

RATE = {"learning_rate": [0.1]}
values = st.one_of(st.floats(0, 1), st.text(max_size=2), st.none(), st.tuples(st.integers(0, 9)))


@given(st.lists(st.lists(values, min_size=1, max_size=3), min_size=1, max_size=3))
def test_a_grid_is_the_product_with_the_last_axis_fastest(axes):
    actual = gt.grid(**{f"axis{i}": axis for i, axis in enumerate(axes)})
    assert list(zip(*actual.values())) == list(itertools.product(*axes))


@pytest.mark.parametrize("form", [list, tuple, np.array, jnp.array, pd.Series, iter])
def test_columns_in_any_common_format(form):
    result = gt.sweep(PARABOLA, gt.sgd, {"learning_rate": form([0.5, 0.25])}, steps=2)
    assert result.loss[:, 0, 1].tolist() == [0.5, 1.125]


def test_hyperparams_that_cannot_be_traced_are_grouped():
    trials = {"nesterov": [False, True, False, False], "momentum": [0.9, 0.9, None, 0.5]}
    trials["learning_rate"] = [0.1] * 4
    result = gt.sweep(PARABOLA, gt.sgd, pd.DataFrame(trials, dtype=object), steps=3)
    thetas = np.sqrt(2 * result.loss[:, 0, 2])
    np.testing.assert_allclose(thetas, [1.44, 1.1502, 1.62, 1.52], rtol=1e-5)


def test_integers_that_fix_a_shape_and_integers_that_do_not():
    task = gt.Task(lambda key, width: jnp.ones(width), lambda w, batch: jnp.sum(w**2) / 2)
    trials = gt.grid(width=[1, 3], digits=[1, 2])
    result = gt.sweep(task, lambda digits: gt.sgd(10**-digits), trials, steps=1)
    expected = trials["width"] * (1 - 10.0 ** -trials["digits"]) ** 2 / 2
    np.testing.assert_allclose(result.score, expected, rtol=1e-5)
    assert result.best.hyperparams == {"width": 1, "digits": 1}


def test_an_integer_that_seeds_a_key_stays_an_integer():
    task = gt.Task(lambda key, n: jax.random.normal(jax.random.key(n)), lambda theta, _: theta)
    result = gt.sweep(task, gt.sgd, gt.grid(learning_rate=0.1, n=[2, 3]), steps=1)
    np.testing.assert_allclose(
        result.loss.ravel(), [task.init(None, 2), task.init(None, 3)], rtol=1e-5
    )


def test_objects_can_be_swept():
    trials = gt.grid(learning_rate=0.1, norm=[gt.norms.L2(), gt.norms.Linf()])
    task = gt.problems.quadratic(1.0, [3.0, -4.0])
    result = gt.sweep(task, gt.steepest_descent, trials, steps=1)
    np.testing.assert_allclose(result.score, [0.81 * 12.5, (2.3**2 + 3.3**2) / 2], rtol=1e-5)


def test_several_optimizers_each_with_its_own_grid():
    grids = {"plain": gt.grid(learning_rate=[0.1]), "adam": gt.grid(learning_rate=0.1, b1=[0.9, 0])}
    result = gt.sweep(PARABOLA, {"adam": gt.adam, "plain": optax.sgd}, grids, steps=1)
    np.testing.assert_allclose(np.sqrt(2 * result.score), [1.9, 1.9, 1.8], rtol=1e-5)
    assert result.optimizers.tolist() == ["adam", "adam", "plain"]
    assert result.leaders in ({"adam": 0, "plain": 2}, {"adam": 1, "plain": 2})
    assert (result.best.optimizer, result.best.hyperparams) == ("plain", {"learning_rate": 0.1})


def test_python_may_branch_on_a_hyperparam():
    def create_optimizer(learning_rate, beta):
        return gt.sgd(learning_rate, momentum=beta if beta > 0 else None)

    trials = gt.grid(learning_rate=0.1, beta=[0.0, 0.9])
    for static in [], ["beta"]:
        result = gt.sweep(PARABOLA, create_optimizer, trials, steps=2, static=static)
        np.testing.assert_allclose(np.sqrt(2 * result.score), [1.62, 1.44], rtol=1e-5)
    with pytest.raises(ValueError, match=r"`beta` cannot be traced.*static=\['beta'\]"):
        gt.sweep(
            PARABOLA,
            create_optimizer,
            gt.grid(learning_rate=0.1, beta=np.arange(300) / 300),
            steps=2,
        )


IDS = 2**24 + np.arange(1, 9, dtype=np.int32)
HALVES = jnp.full(3, 1.5, jnp.bfloat16)


@pytest.mark.parametrize(
    ("function", "values"),
    [
        (lambda n: jnp.sum(IDS % n), [7, 16, 21]),
        (lambda n: n**9 / 10**9, [3, 50]),
        (lambda n: n % 10, [2**24 + 1, 2**40 + 3]),
        (lambda n: HALVES[0] * n / 7, [3, 5]),
        (lambda x: jax.lax.scan(lambda h, _: (h * x, None), HALVES, length=2)[0][0], [0.5, 2.0]),
        (lambda x: (HALVES * x).dtype.itemsize + x, [0.5, 2.0]),
        (lambda x: (1 - x) * 1e9, [0.5, 1 - 1e-9, 1 - 2e-9]),
        (lambda x: x if isinstance(x, float) else 0.0, [0.25, 0.5]),
        (lambda x: np.sqrt(x), [4.0, 9.0]),
        (lambda x: sum(x), [(1, 2), (1.5, 2), (1, 2)]),
    ],
)
def test_a_hyperparam_acts_as_its_python_value(function, values):
    task = gt.Task(lambda key: 0.0, lambda _, batch, x: 1.0 * function(x), evaluate=jnp.sin)
    result = gt.sweep(task, gt.sgd(0.1), {"x": values}, steps=1)
    np.testing.assert_allclose(result.loss.ravel(), [float(function(x)) for x in values], 1e-2)


def test_equal_tuples_and_warm_up_lengths_share_one_trace():
    traces = []

    def init(key, shape):
        traces.append(shape)
        return jnp.ones(shape)

    def optimizer(warmup):
        return gt.sgd(gt.warmup_cosine(1.0, warmup, 100))

    trials = [{"shape": tuple([2, 3]), "warmup": n} for n in range(1, 65)]  # noqa: C409
    result = gt.sweep(gt.Task(init, lambda w, batch: w[0, 0]), optimizer, trials, steps=2)
    np.testing.assert_allclose(result.score, 1 - 1 / np.arange(1, 65), atol=1e-6)
    assert len(traces) <= 2


def test_trials_as_dicts_and_a_winner_confirmed_on_more_seeds():
    task = gt.Task(lambda key, shape: jnp.full(shape, 2.0), lambda w, batch: jnp.sum(w**2) / 2)
    trials = [{"learning_rate": 0.1, "shape": (1,)}]
    trials.append(trials[0] | {"momentum": 0.9})
    result = gt.sweep(task, gt.sgd, trials, steps=2)
    np.testing.assert_allclose(np.sqrt(2 * result.score), [1.62, 1.44], rtol=1e-5)
    assert result.run(0).hyperparams == trials[0]
    for winner in result.best.hyperparams, trials[1]:
        repeated = gt.sweep(task, gt.sgd, winner, steps=2, seeds=3)
        np.testing.assert_allclose(repeated.seed_scores, [[1.44**2 / 2] * 3], rtol=1e-5)


def test_invalid_combinations_are_listed_with_code_that_drops_them():
    scope = {
        "trials": gt.grid(learning_rate=[0.1, 0.2], momentum=[None, 0.9], nesterov=[False, True])
    }
    with pytest.raises(ValueError, match="'momentum': None, 'nesterov': True.*needs") as caught:
        gt.sweep(PARABOLA, gt.sgd, scope["trials"], steps=1)
    exec(textwrap.dedent(str(caught.value).partition("from a grid:\n")[2]), scope)
    assert len(gt.sweep(PARABOLA, gt.sgd, scope["trials"], steps=1).score) == 6


def create_task(**changes):
    return gt.Task(**{"init": PARABOLA.init, "loss": PARABOLA.loss} | changes)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ({"trials": {"lr": [0.1]}}, "Unknown hyperparameter `lr`.*learning_rate"),
        ({"trials": {"momentum": [0.1]}}, "needs `learning_rate`"),
        ({"trials": {"learning_rate": [0.1, 0.2], "momentum": [0.9]}}, "differ in length"),
        ({"trials": {"learning_rate": []}}, "`learning_rate` is empty"),
        ({"trials": {}}, "needs `learning_rate`"),
        ({"trials": [0.1]}, "dict of columns"),
        ({"trials": RATE | {"momentum": 0.1}}, "one value per trial"),
        ({"trials": RATE | {"steps": [5]}}, "cannot be called `steps`"),
        ({"progress": print}, "as `callback`"),
        ({"keep": "first"}, "keep must be"),
        ({"keep": "last", "patience": 2}, "patience keeps the best"),
        ({"trial_axis": "x"}, "axis of the mesh"),
        ({"checkpoint": "gs://bucket/run"}, "is a URL"),
        ({"task": create_task(validation=(X, Y))}, "validation must be"),
        ({"task": create_task(evaluate=lambda p: p * np.random.rand())}, "evaluate is not pure"),
        ({"optimizer": lambda learning_rate: gt.sgd(np.random.rand())}, "optimizer is not pure"),
        ({"trials": {"learning_rate": np.ones((2, 2))}}, "one axis"),
        ({"trials": {"learning_rate": [0.1, np.nan]}}, "holds NaN"),
        (
            {"trials": gt.grid(learning_rate=0.1, momentum=[0.5, 1.5])},
            r"momentum must be in \[0, 1",
        ),
        ({"trials": {"adam": RATE}}, "trials for"),
        ({"optimizer": gt.sgd(0.1)}, "function that builds one"),
        ({"optimizer": lambda learning_rate: 3}, r"must return an \(init, update\)"),
        ({"steps": 0}, "steps must be"),
        ({"seeds": 1.5}, "seeds must be"),
        ({"seeds": [3, 4]}, "one count"),
        ({"task": create_task(), "maximize": True}, "metric must say"),
        *(
            ({"task": create_task(evaluate=lambda p, k=name: {k: p})}, "Pass maximize=True")
            for name in [
                "val_accuracy",
                "return",
                "auroc",
                "psnr",
                "top1",
                "elbo",
                "neg_mse",
                "1-error",
            ]
        ),
        ({"task": create_task(init=lambda key: np.random.rand(1))}, "init is not pure"),
        ({"task": create_task(loss=lambda p, b: p * np.random.rand())}, "not pure.*jax.random"),
        ({"task": create_task(data=lambda: (yield))}, "generator function. Call it"),
        ({"static": ["beta"]}, "static names"),
        ({"metric": "accuracy"}, "metric must say"),
        ({"task": create_task(loss=lambda p, b: p * jnp.ones(3))}, r"real scalar.*\(3,\)"),
        ({"task": create_task(loss=lambda p, b: (p, p))}, "scalar, but is a tuple"),
        ({"task": create_task(loss=lambda p: p)}, r"loss\(params, batch\)"),
        ({"task": create_task(loss=lambda p, b, rng: p)}, "needs `rng`.*called `key`"),
        ({"task": create_task(loss=lambda p, b, state: p)}, "init must return a pair"),
        ({"task": create_task(init=lambda key: 2)}, "no floating-point parameter"),
        ({"task": create_task(evaluate=lambda p: {"a": p, "b": p})}, "metric must say"),
        ({"task": create_task(data=(X, Y))}, "data must be minibatches"),
        (
            {
                "task": create_task(loss=lambda p, b, momentum=0: p),
                "trials": RATE | {"momentum": [0.1]},
            },
            "Both the optimizer and the task take `momentum`",
        ),
    ],
)
def test_invalid_options_name_their_cause(call, message):
    call = {"task": PARABOLA, "optimizer": gt.sgd, "trials": RATE, "steps": 2} | call
    with pytest.raises((TypeError, ValueError), match=message):
        gt.sweep(**call)


def test_requests_that_cannot_fit_are_refused_with_their_size():
    with pytest.raises(MemoryError, match="1,000,000,000,000 points would take 64"):
        gt.grid(**dict.fromkeys("abcd", range(1000)))
    with pytest.raises(MemoryError, match="1,000,000,000,000 steps would take"):
        gt.sweep(regression.create_task(), gt.sgd, RATE, steps=10**12)
    oversized_task = gt.Task(lambda key: jnp.zeros((10**6, 10**6)), lambda w, batch: w[0, 0])
    with pytest.raises(MemoryError, match="One run's parameters"):
        gt.sweep(oversized_task, gt.sgd, RATE, steps=1)


def test_float64_is_kept_when_enabled():
    with jax.enable_x64():
        result = gt.sweep(gt.problems.quadratic(), gt.sgd, RATE, steps=30)
    np.testing.assert_allclose(result.loss[0, 0], 2 * 0.81 ** np.arange(30), rtol=1e-13)
