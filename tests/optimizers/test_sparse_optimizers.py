"""Sparse gradients give the dense result, or with `lazy=True` the documented one."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import gradtransforms as gt

ROWS, WIDTH, BATCH, STEPS = 5, 2, 4, 4
OPTIMIZERS = {
    "sgd": gt.sgd(0.1),
    "nesterov": gt.sgd(0.1, 0.9, nesterov=True),
    "adagrad": gt.adagrad(gt.warmup_cosine(0.1, 1, 10)),
    "adagrad-no-eps": gt.adagrad(0.1, eps=0),
    "adagrad-decayed": gt.adagrad(0.1, weight_decay=0.5),
    "rmsprop": gt.rmsprop(0.1, centered=True, momentum=0.5),
    "adam": gt.adam(0.1),
    "adamw": gt.adamw(0.1, weight_decay=0.5),
    "sign_sgd": gt.sign_sgd(0.1),
    "lion": gt.lion(0.1),
    "steepest": gt.steepest_descent(0.1, gt.norms.Linf()),
    "muon": gt.muon(0.1),
    "soap": gt.soap(0.1),
}
# Quarters add up exactly in any order, so a sum that cancels is zero on both sides.
histories = st.tuples(
    arrays(np.int32, (STEPS, BATCH), elements=st.integers(-2, ROWS + 1), fill=st.nothing()),
    arrays(np.float32, (STEPS, BATCH, WIDTH), elements=st.integers(-8, 8).map(lambda k: k / 4)),
)


def sample_history(seed, *leading):
    rng = np.random.default_rng(seed)
    indices = rng.integers(-1, ROWS + 1, (*leading, STEPS, BATCH), np.int32)
    return indices, np.float32(rng.integers(-8, 9, (*indices.shape, WIDTH)) / 4)


def make_params(dtype=np.float32):
    table = np.linspace(0.5, 2, ROWS * WIDTH).reshape(ROWS, WIDTH)
    return {"table": table.astype(dtype), "bias": np.ones(WIDTH, dtype)}


def compute_dense_gradients(indices, values):
    """Return each step's dense gradient. Padding matches no row."""
    return np.einsum("...br,...bw->...rw", indices[..., None] == np.arange(ROWS), values)


def fill_padding_with_nan(indices, values):
    return np.where(((indices < 0) | (indices >= ROWS))[..., None], np.nan, values)


def apply_step(tx, carry, gradient):
    params, state = carry
    grads = {"table": gradient, "bias": params["bias"]}
    updates, state = tx.update(grads, state, params)
    return gt.apply_updates(params, updates), state


@jax.jit
def train_mixed(tx, params, history, dense, use_dense):
    """Run through a history, taking the dense form of the gradient where `use_dense` says so."""

    def scan_step(carry, inputs):
        rows, table, is_dense = inputs
        forms = (
            lambda: apply_step(tx, carry, table),
            lambda: apply_step(tx, carry, gt.SparseRows(*rows)),
        )
        return jax.lax.cond(is_dense, *forms), None

    return jax.lax.scan(scan_step, (params, tx.init(params)), (history, dense, use_dense))[0]


def assert_close(actual, expected):
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert a.dtype == b.dtype
        np.testing.assert_allclose(np.float64(a), np.float64(b), rtol=1e-5, atol=1e-6)


def assert_forms_agree(tx, history, use_dense, dtype=np.float32, gradient_dtype=None):
    indices, values = history
    sparse = indices, fill_padding_with_nan(indices, values).astype(gradient_dtype or dtype)
    dense = compute_dense_gradients(indices, values).astype(gradient_dtype or dtype)
    run = functools.partial(train_mixed, tx, make_params(dtype), sparse, dense)
    expected = run(np.ones(STEPS, bool))
    assert np.isfinite(np.float32(expected[0]["table"])).all()
    assert_close(run(np.zeros(STEPS, bool)), expected)
    assert_close(run(use_dense), expected)


@pytest.mark.parametrize("name", OPTIMIZERS)
@given(history=histories, use_dense=arrays(bool, STEPS))
def test_sparse_dense_and_mixed_runs_agree(name, history, use_dense):
    assert_forms_agree(OPTIMIZERS[name], history, use_dense)


@pytest.mark.parametrize(
    "name, dtype, gradient_dtype",
    [
        ("sgd", jnp.bfloat16, jnp.float32),
        ("adagrad", jnp.bfloat16, jnp.bfloat16),
        ("adagrad", jnp.float16, jnp.float16),
        ("adam", jnp.bfloat16, jnp.bfloat16),
    ],
)
@given(history=histories)
def test_they_agree_in_16_bits(name, dtype, gradient_dtype, history):
    assert_forms_agree(OPTIMIZERS[name], history, np.arange(STEPS) > 1, dtype, gradient_dtype)


def test_vmap_over_rates_and_indices_follows_the_formula():
    def run_training(rate, history):
        tx, params = gt.adagrad(rate), make_params()
        body = lambda carry, rows: (apply_step(tx, carry, gt.SparseRows(*rows)), None)  # noqa: E731
        return jax.lax.scan(body, (params, tx.init(params)), history)[0][0]["table"]

    rates, history = np.float32([0.1, 0.2, 0.3]), sample_history(0, 3)
    g = np.float64(compute_dense_gradients(*history))
    displacement = (g / (np.sqrt(np.cumsum(g**2, 1)) + 1e-8)).sum(1)
    expected = make_params()["table"] - rates[:, None, None] * displacement
    np.testing.assert_allclose(jax.jit(jax.vmap(run_training))(rates, history), expected, atol=1e-6)


@pytest.mark.parametrize("tx", [gt.sgd(1.0), gt.adagrad(1.0), gt.sign_sgd(1.0)])
def test_an_eager_update_without_params_stays_sparse(tx):
    updates, _ = tx.update(gt.SparseRows([1, 1, 3], [3.0, -2.0, 5.0]), tx.init(jnp.zeros(3)))
    np.testing.assert_allclose(updates.to_dense(3), [0, -1, 0], rtol=1e-6)


@pytest.mark.parametrize("name", ["sgd", "adagrad"])
def test_an_empty_batch_changes_nothing(name):
    tx, params = OPTIMIZERS[name], make_params()
    rows = gt.SparseRows([], np.zeros((0, WIDTH)))
    new, _ = jax.jit(apply_step)(tx, (params, tx.init(params)), rows)
    np.testing.assert_array_equal(new["table"], params["table"])


def test_a_rule_that_needs_the_table_size_requires_params():
    tx = OPTIMIZERS["steepest"]
    with pytest.raises(ValueError, match="Pass params"):
        tx.update(gt.SparseRows([0], [1.0]), tx.init(jnp.zeros(3)))


def update_momentum(g, t, p, u, _):
    return 0.9 * u + g, 0.9 * u + g, _


def update_rmsprop(g, t, p, _, s):
    s = 0.9 * s + 0.1 * g**2
    return g / (np.sqrt(s) + 1e-8), _, s


def update_adamw(g, t, p, m, s):
    m, s = 0.9 * m + 0.1 * g, 0.999 * s + 0.001 * g**2
    return m / (1 - 0.9**t) / (np.sqrt(s / (1 - 0.999**t)) + 1e-8) + 0.5 * p, m, s


def update_lion(g, t, p, m, _):
    return np.sign(0.75 * m + 0.25 * g), 0.5 * m + 0.5 * g, _


LAZY = {
    update_momentum: gt.sgd(0.1, 0.9, lazy=True),
    update_rmsprop: gt.rmsprop(0.1, lazy=True),
    update_adamw: gt.adamw(0.1, weight_decay=0.5, lazy=True),
    update_lion: gt.lion(0.1, 0.75, 0.5, weight_decay=0, lazy=True),
}


@jax.jit
def train_sparse(tx, history):
    def scan_step(carry, rows):
        return apply_step(tx, carry, gt.SparseRows(*rows)), None

    return jax.lax.scan(scan_step, (make_params(), tx.init(make_params())), history)[0][0]["table"]


@pytest.mark.parametrize("formula", LAZY)
@given(history=histories)
def test_lazy_steps_only_the_indexed_rows_with_a_shared_count(formula, history):
    table = np.float64(make_params()["table"])
    m, s = np.zeros_like(table), np.zeros_like(table)
    for t, (indices, g) in enumerate(
        zip(history[0], np.float64(compute_dense_gradients(*history))), 1
    ):
        is_active = np.isin(np.arange(ROWS), indices)
        direction, m[is_active], s[is_active] = formula(
            g[is_active], t, table[is_active], m[is_active], s[is_active]
        )
        table[is_active] -= 0.1 * direction
    actual = train_sparse(LAZY[formula], (history[0], fill_padding_with_nan(*history)))
    np.testing.assert_allclose(actual, table, atol=1e-5)


def measure_temporary_bytes(tx, rows, dtype):
    def compute_loss(table, indices):
        return jnp.sum(jnp.tanh(table[indices]))

    def train_table(table, state, batches):
        def scan_step(carry, indices):
            _, grads = gt.sparse_value_and_grad(compute_loss)(carry[0], indices)
            updates, state = tx.update(grads, carry[1], carry[0])
            return (gt.apply_updates(carry[0], updates), state), None

        return jax.lax.scan(scan_step, (table, state), batches)[0]

    table = jax.ShapeDtypeStruct((rows, 8), dtype)
    inputs = table, jax.eval_shape(tx.init, table), jax.ShapeDtypeStruct((3, 16), jnp.int32)
    compiled = jax.jit(train_table, donate_argnums=(0, 1)).lower(*inputs).compile()
    return compiled.memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize(
    "tx, dtype",
    [
        (gt.sgd(0.1), jnp.float32),
        (gt.adagrad(0.1), jnp.float32),
        (gt.adagrad(0.1), jnp.float16),
        (gt.adamw(0.1, lazy=True), jnp.float32),
    ],
)
def test_temporary_memory_does_not_depend_on_the_table(tx, dtype):
    assert (
        measure_temporary_bytes(tx, 1_000_000, dtype)
        == measure_temporary_bytes(tx, 1000, dtype)
        < 16_000
    )


def test_tuned_adagrad_beats_tuned_sgd_when_features_are_rare():
    rng, features, examples = np.random.default_rng(0), 500, 3000
    frequency = 1 / np.arange(1, features + 1) ** 1.2
    words = rng.choice(features, (examples, 10), p=frequency / frequency.sum())
    truth = (
        3 * rng.normal(size=features) * (np.arange(features) >= 10)
    )  # common words are uninformative
    signs = np.where(rng.logistic(size=examples) < truth[words].sum(1), 1.0, -1.0)
    gradient = gt.sparse_value_and_grad(lambda w, x, y: jax.nn.softplus(-y * w[x].sum()))

    def compute_cumulative_loss(optimizer, rate):
        tx, weights = optimizer(rate), jnp.zeros(features)

        def train_table(carry, example):
            loss, grads = gradient(carry[0], *example)
            updates, state = tx.update(grads, carry[1])
            return (gt.apply_updates(carry[0], updates), state), loss

        return jax.lax.scan(train_table, (weights, tx.init(weights)), (words, signs))[1].sum()

    rates = np.geomspace(0.01, 10, 13)
    adagrad, sgd = (
        jax.jit(jax.vmap(functools.partial(compute_cumulative_loss, f)))(rates)
        for f in (gt.adagrad, gt.sgd)
    )
    assert 0 < sgd.argmin() < len(rates) - 1
    assert adagrad.min() < 0.9 * sgd.min()
