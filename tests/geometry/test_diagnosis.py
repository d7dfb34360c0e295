"""`diagnose`: its numbers, its table, and its limits beside real sweeps."""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import gradtransforms as gt
from gradtransforms import norms


@pytest.fixture(scope="module")
def quadratic_diagnosis():
    def compute_loss(p):
        return (4 * jnp.sum(p["w"] ** 2) + p["b"] ** 2) / 2

    return gt.diagnose(compute_loss, {"w": np.diag([1.0, -1.0]), "b": 2.0}, momentum=0.5)


def test_numbers_match_the_closed_forms(quadratic_diagnosis):
    assert quadratic_diagnosis.gradient_rms == pytest.approx({"['b']": 2, "['w']": np.sqrt(8)})
    expected = {"L2": (6, 4), "Linf": (10, 17), "Spectral": (10, 9)}
    assert list(quadratic_diagnosis.norms) == list(expected)
    for name, (dual, h) in expected.items():
        row = quadratic_diagnosis.norms[name]
        assert_allclose([row.dual, row.smoothness, row.decrease], [dual, h, dual**2 / 2 / h], 1e-4)
    assert quadratic_diagnosis.best_norm == "Spectral"
    assert_allclose(
        [quadratic_diagnosis.sgd_limit, quadratic_diagnosis.momentum_limit],
        [2 / 4, 2 * 1.5 / 4],
        rtol=1e-4,
    )
    assert (
        quadratic_diagnosis.sweep_range[0]
        < quadratic_diagnosis.sgd_limit
        < quadratic_diagnosis.momentum_limit
        < quadratic_diagnosis.sweep_range[1]
    )


def test_the_table(quadratic_diagnosis):
    lines = [" ".join(line.split()) for line in str(quadratic_diagnosis).splitlines()]
    assert {"['w'] 2.83", "L2 6 4 4.5", "Spectral 10 9 5.56 <- largest"} <= set(lines)
    assert "Largest stable learning rate here: SGD 0.5, momentum 0.5 0.75." in lines


def test_a_long_table_shows_the_extremes(quadratic_diagnosis):
    text = str(
        dataclasses.replace(quadratic_diagnosis, gradient_rms={f"<{i}>": i for i in range(100)})
    )
    assert [i for i in range(100) if f"<{i}>" in text] == [*range(8), *range(92, 100)]
    assert "84 leaves" in text


def test_a_loss_without_positive_curvature_sets_no_limit():
    diagnosis = gt.diagnose(lambda x: -jnp.sum(x**2), jnp.ones(2), {})
    assert diagnosis.sgd_limit == diagnosis.momentum_limit == np.inf
    assert "has no limit" in str(diagnosis)
    with pytest.raises(ValueError, match="no positive curvature"):
        _ = diagnosis.sweep_range


def test_a_minimum_has_zero_decrease_but_has_a_limit():
    diagnosis = gt.diagnose(lambda x: jnp.sum(x**2), jnp.zeros(2), {"mine": norms.L1()})
    assert {name: row.decrease for name, row in diagnosis.norms.items()} == {"L2": 0, "mine": 0}
    assert_allclose(diagnosis.sgd_limit, 1, rtol=1e-4)


def test_an_equinox_model_is_reported_by_layer():
    model = eqx.nn.MLP(2, 1, 2, 1, jnp.tanh, key=jax.random.key(0))

    def compute_loss(model):
        return (model(jnp.ones(2))[0] - 1) ** 2

    diagnosis = gt.diagnose(compute_loss, model)
    leaves = jax.tree.leaves_with_path(eqx.filter_jit(eqx.filter_grad(compute_loss))(model))
    rms = {jax.tree_util.keystr(path): np.sqrt(np.mean(np.square(g))) for path, g in leaves}
    assert diagnosis.gradient_rms == pytest.approx(rms, rel=1e-4)
    dual = sum(np.linalg.norm(g, "nuc" if g.ndim > 1 else 1) for _, g in leaves)
    assert_allclose(diagnosis.norms["Spectral"].dual, dual, rtol=1e-4)


def sweep_around_limits(diagnosis, task, factors, steps):
    """Sweep SGD and momentum at multiples of their predicted limits, a row for each."""
    rates = np.outer([diagnosis.sgd_limit, diagnosis.momentum_limit], factors)
    momenta = np.repeat([0, diagnosis.momentum], len(factors))
    trials = {"learning_rate": rates.ravel(), "momentum": momenta}
    result = gt.sweep(task, gt.sgd, trials, steps=steps)
    return rates, result.diverged.reshape(rates.shape), result.score.reshape(rates.shape)


@pytest.mark.parametrize("n, momentum", [(2, 0.9), (30, 0.5)])
def test_the_limits_are_exact_on_quadratics(n, momentum):
    root = np.random.default_rng(0).normal(size=(n, n))
    task = gt.problems.quadratic(root @ root.T + np.eye(n), start=np.ones(n))
    diagnosis = gt.diagnose(task.evaluate, np.ones(n), {}, momentum=momentum)
    _, diverged, score = sweep_around_limits(diagnosis, task, [0.99, 1.01], steps=1000)
    assert diverged.tolist() == [[False, True], [False, True]]
    assert (score[:, 0] < 1e-6).all()


@pytest.mark.parametrize("seed", [0, 2])
def test_the_limits_hold_within_a_factor_of_three_on_the_airfoil_surrogate(seed):
    airfoil = gt.problems.airfoil()
    params = airfoil.init(jax.random.key(seed))
    diagnosis = gt.diagnose(lambda p: airfoil.loss(p, airfoil.data.arrays), params, {})
    task = gt.Task(lambda key: params, airfoil.loss, airfoil.data, airfoil.evaluate)
    factors = 2 ** np.arange(-4, 2.5, 0.5)
    rates, diverged, score = sweep_around_limits(diagnosis, task, factors, steps=1000)
    assert not diverged[:, factors < 1 / 3].any() and diverged[:, factors > 3].all()
    best = np.take_along_axis(rates, score.argmin(axis=1, keepdims=True), axis=1)
    assert (diagnosis.sweep_range[0] < best).all() and (best < diagnosis.sweep_range[1]).all()


@pytest.mark.parametrize(
    "changes, error, message",
    [
        ({"loss": lambda p: jnp.sqrt(p["w"])}, ValueError, r"gradient is not finite at \['w'\]"),
        ({"loss": lambda p: p["w"] ** 1.5}, ValueError, "second derivative is not finite"),
        ({"momentum": 1}, ValueError, "momentum must be in"),
        ({"candidates": [norms.L1()]}, TypeError, "candidates must be a dict"),
        ({"candidates": {"L2": norms.L1()}}, ValueError, '"L2" is reserved'),
    ],
)
def test_errors_name_the_cause(changes, error, message):
    with pytest.raises(error, match=message):
        gt.diagnose(**{"loss": lambda p: p["w"] ** 2, "params": {"w": 0.0}, **changes})
