import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import regression
from regression import PARABOLA

import gradtransforms as gt

RATE = {"learning_rate": [0.1]}


def test_state_is_threaded_and_reaches_evaluate():
    def loss(theta, batch, state):
        return theta**2 / 2, {"sum": state["sum"] + theta, "key": jax.random.split(state["key"])[0]}

    def init(key):
        return 2.0, {"sum": 0.0, "key": key}

    task = gt.Task(init, loss, evaluate=lambda theta, state: state["sum"])
    best = gt.sweep(task, gt.sgd, {"learning_rate": [0.1, 1e30]}, steps=2).best
    assert (best.score, best.params) == pytest.approx((3.8, 1.62))
    assert best.state["key"] == jax.random.split(jax.random.split(jax.random.key(0))[0])[0]


def test_state_that_would_be_truncated_is_refused():
    task = gt.Task(lambda key: (2.0, 0), lambda theta, batch, state: (theta, state + 0.5))
    with pytest.raises(TypeError, match=r"changes the model state.*int32\[\] to float32"):
        gt.sweep(task, gt.sgd, RATE, steps=2)


def test_a_dropout_rate_is_swept_with_fresh_noise_that_trials_share():
    def loss(theta, batch, key, dropout):
        return jnp.mean(jax.random.uniform(key, (4000,)) < dropout)

    trials = gt.grid(dropout=[0.2, 0.7], learning_rate=[0.1, 0.2])
    loss = gt.sweep(gt.Task(PARABOLA.init, loss), gt.sgd, trials, steps=4, seeds=2).loss
    np.testing.assert_allclose(loss.mean((1, 2)), trials["dropout"], atol=0.02)
    assert (loss[0] == loss[1]).all() and len(np.unique(loss[0])) > 5


def test_several_metrics_one_of_which_is_maximized():
    task = gt.Task(PARABOLA.init, PARABOLA.loss, evaluate=lambda x: {"loss": x**2, "theta": x})
    rates = np.array([0.5, 0.1, 9.0])
    options = {"steps": 5, "eval_every": 2}
    assert gt.sweep(task, gt.sgd, {"learning_rate": rates}, **options).best.trial == 0
    result = gt.sweep(
        task, gt.sgd, {"learning_rate": rates}, metric="theta", maximize=True, **options
    )
    assert result.eval_steps.tolist() == [2, 4, 5]
    expected = 2 * (1 - rates[:, None]) ** result.eval_steps
    np.testing.assert_allclose(result.metrics["theta"][:, 0], expected, rtol=1e-5)
    assert result.best.score == pytest.approx(2 * 0.9**5)
    assert result.score.argmax() == 1 and result.score[2] == -np.inf


def test_complex_parameters_descend():
    task = gt.Task(lambda key: jnp.zeros((), jnp.complex64), lambda z, _: abs(z - (1 + 2j)) ** 2)
    best = gt.sweep(task, gt.sgd, RATE, steps=3).best
    assert complex(best.params) == pytest.approx((1 + 2j) * (1 - 0.8**3))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_small_steps_add_up_in_16_bit_parameters(dtype):
    task = gt.Task(lambda key: jnp.ones(2, dtype), lambda w, batch: w.sum())
    best = gt.sweep(task, gt.adam, gt.grid(learning_rate=1e-3, b1=[0.8, 0.9]), steps=100).best
    assert best.params.dtype == dtype
    np.testing.assert_allclose(np.float32(best.params), 0.9, atol=2**-8)


def test_optax_state_keeps_its_dtype_under_traced_hyperparams():
    task = gt.Task(lambda key: jnp.full(1, 2, jnp.bfloat16), lambda w, batch: jnp.sum(w**2) / 2)
    best = gt.sweep(task, optax.sgd, RATE | {"momentum": [0.9]}, steps=2).best
    np.testing.assert_allclose(np.float32(best.params), 1.44, atol=2**-6)


def test_sparse_gradients_train_as_dense_ones():
    token_ids = np.random.default_rng(0).integers(0, 30, (40, 3))

    def loss(params, batch):
        return jnp.mean((params["table"][batch].sum(1) + params["bias"] - batch[:, 0] % 2) ** 2)

    def run_sweep(optimizer, sparse):
        params = {"table": jnp.zeros(30), "bias": 0.0}
        task = gt.Task(lambda key: params, loss, gt.minibatches(token_ids, 4), sparse=sparse)
        return gt.sweep(task, optimizer, {"learning_rate": [0.03, 0.1, 0.2, 0.3]}, steps=20)

    mask = {"table": True, "bias": False}
    dense = run_sweep(lambda learning_rate: optax.adagrad(learning_rate, 0.1, 0), None)
    regression.assert_same_result(
        run_sweep(lambda learning_rate: gt.adagrad(learning_rate, 0.1, 0), mask), dense, 1e-3
    )


def test_a_convolution_trains_as_in_a_hand_written_loop():
    signal = jnp.arange(6.0)

    def loss(kernel, batch=None):
        return jnp.mean((jnp.convolve(signal, kernel, "valid") - 1) ** 2)

    result = gt.sweep(
        gt.Task(lambda key: jnp.ones(2), loss), gt.sgd, {"learning_rate": [0.01]}, steps=3
    )
    kernel = jnp.ones(2)
    for _ in range(3):
        kernel -= 0.01 * jax.grad(loss)(kernel)
    np.testing.assert_allclose(result.best.params, kernel, rtol=1e-5)


@pytest.mark.parametrize("scale", [0.7, 0.5])
@pytest.mark.parametrize("adam", [gt.adam, optax.adam])
def test_any_chain_steps_16_bit_weights_as_it_would_float32_ones(adam, scale):
    task = gt.Task(lambda key: jnp.ones(2, jnp.bfloat16), lambda w, batch: w.sum())
    tx = optax.apply_if_finite(optax.chain(adam(1e-3), optax.scale(scale)), 3)
    best = gt.sweep(task, tx, steps=50).best
    assert best.params.tolist() == [float(jnp.bfloat16(1 - 0.05 * scale))] * 2


def test_low_precision_state_trains_as_float32_state_does():
    trials = gt.grid(learning_rate=[1e-3, 2e-3], state_dtype=[None, jnp.bfloat16])
    task = gt.Task(lambda key: jnp.ones(256, jnp.bfloat16), lambda w, batch: jnp.float32(w).mean())
    result = gt.sweep(task, gt.adam, trials, steps=200)
    np.testing.assert_allclose(result.score, 1 - 200 * trials["learning_rate"], atol=0.005)
    assert result.run(1).opt_state.nu.dtype == jnp.bfloat16


def test_the_schedule_free_evaluation_point_is_scored_and_returned():
    tx, w = optax.contrib.schedule_free_adamw(0.3), regression.init(jax.random.key(0))
    state = tx.init(w)
    for batch in regression.iter_batches(20):
        updates, state = tx.update(jax.grad(regression.loss)(w, batch), state, w)
        w = w + updates
    point = optax.contrib.schedule_free_eval_params(state, w)
    best = gt.sweep(regression.create_task(), tx, steps=20).best
    np.testing.assert_allclose(best.params, point, rtol=1e-4)
    np.testing.assert_allclose(best.trained_params, w, rtol=1e-4)
    assert best.score == pytest.approx(float(regression.create_task().evaluate(point)), rel=1e-3)


def test_an_equinox_module_is_trained_as_it_is_and_keeps_its_static_fields():
    def init(key, width, rate):
        return eqx.nn.MLP(3, "scalar", width, 1, jnp.tanh, key=key), eqx.nn.Dropout(rate)

    def loss(model, batch, key):
        return jnp.mean((jax.vmap(model[0])(model[1](batch[0], key=key)) - batch[1]) ** 2)

    trials = {"learning_rate": [0.1] * 3, "width": [2, 4, 4], "rate": [0.0, 0.0, 0.25]}
    result = gt.sweep(gt.Task(init, loss, regression.DATA), gt.sgd, trials, steps=3)
    model = init(jax.random.key(0), 4, 0.0)
    for batch in regression.iter_batches(3):
        grads = eqx.filter_grad(loss)(model, batch, None)
        model = eqx.apply_updates(model, jax.tree.map(lambda g: -0.1 * g, grads))
    assert eqx.tree_equal(result.run(1).params, model, rtol=1e-4, atol=1e-6)
    assert result.run(2).params[1].p == 0.25


def test_a_loss_may_return_more_and_ask_for_the_step_and_the_seed():
    def loss(theta, batch, state, step, seed):
        return theta**2 / 2, state + 1, {"theta": theta, "clock": 10 * seed + step + state}

    task = gt.Task(lambda key, seed: (2.0 + seed, 0), loss)
    training = gt.sweep(task, gt.sgd, {"learning_rate": [0.5]}, steps=3, seeds=2).training
    assert training["theta"].tolist() == [[[2, 1, 0.5], [3, 1.5, 0.75]]]
    assert training["clock"].tolist() == [[[0, 2, 4], [10, 12, 14]]]


def test_a_default_is_not_replaced_silently():
    task = gt.Task(PARABOLA.init, lambda theta, batch, step=0.25: step * theta)
    with pytest.warns(UserWarning, match="keeps its default for `step`"):
        assert gt.sweep(task, gt.sgd(0), steps=2).loss.tolist() == [[[0.5, 0.5]]]


def test_the_optimizer_may_ask_for_the_steps_and_evaluate_for_its_state():
    def optimizer(steps):
        return optax.chain(optax.snapshot("norm", optax.tree.norm), gt.sgd(2 / steps))

    def evaluate(theta, opt_state):
        return opt_state[0].measurement["norm"]

    task = gt.Task(PARABOLA.init, PARABOLA.loss, evaluate=evaluate)
    result = gt.sweep(task, optimizer, steps=4, eval_every=1)
    assert result.metrics["evaluation"].tolist() == [[[2, 1, 0.5, 0.25]]]


def test_trials_of_a_seed_start_identically_under_any_kind_of_key():
    with jax.default_prng_impl("rbg"):
        task = gt.Task(lambda key: jax.random.normal(key), lambda theta, batch: theta)
        result = gt.sweep(task, gt.sgd, {"learning_rate": np.arange(8) / 8}, steps=1, seeds=2)
        starts = [task.init(jax.random.key(seed)) for seed in range(2)]
    np.testing.assert_allclose(result.loss[..., 0], [starts] * 8, rtol=1e-5)


@pytest.mark.parametrize("flag", [jax.debug_nans, jax.disable_jit])
def test_debugging_flags_lead_to_record_path_which_obeys_them(flag):
    recorded = []

    def loss(theta, batch):
        recorded.append(float(jax.lax.stop_gradient(theta)))
        return jnp.log(theta)

    task = gt.Task(lambda key: 1.0, loss)
    with flag(True):
        with pytest.raises(RuntimeError, match="cannot run under jax_d.*record_path"):
            gt.sweep(task, gt.sgd, RATE, steps=2)
        if flag is jax.debug_nans:
            with pytest.raises(FloatingPointError, match="log"):
                gt.record_path(task, gt.sgd(2.0), steps=2)
        else:
            assert gt.record_path(task, gt.sgd(2.0), steps=2).params[1] == -1
    assert recorded[:2] == [1, -1]
