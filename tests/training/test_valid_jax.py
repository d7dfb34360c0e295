"""What works in a plain loop works in a sweep, with the same result."""

import dataclasses
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import optax
import optimistix as optx
import pytest
import regression
from flax import nnx
from regression import X, Y

import gradtransforms as gt

STEPS = 5
RATES = np.linspace(0.02, 0.1, 16).tolist()
MATRIX = np.array([[3, 1, 0], [1, 2, 0], [0, 0, 1]], np.float32)
slow = pytest.mark.slow
trial_counts = pytest.mark.parametrize("trial_count", [pytest.param(1, marks=slow), 16])


def sweep_rates(algorithm, *optimizer, trial_count=16, **options):
    trials = {"learning_rate": RATES[-trial_count:]}
    return gt.sweep(algorithm, *optimizer, trials=trials, steps=STEPS, **options)


def run_gradient_descent(compute_loss, learning_rate=RATES[-1]):
    """Return the losses of gradient descent, in a plain loop."""
    weights, losses = regression.init(jax.random.key(0)), []
    differentiated = jax.jit(jax.value_and_grad(compute_loss))
    for _ in range(STEPS):
        loss, gradient = differentiated(weights, None)
        weights, losses = weights - learning_rate * gradient, [*losses, loss]
    return losses


def sweep_loss(compute_loss, kind, **options):
    """Sweep gradient descent, as a Task or as an Algorithm."""
    if kind == "task":
        return sweep_rates(gt.Task(regression.init, compute_loss), gt.sgd, **options)

    def take_step(weights, batch, learning_rate):
        loss, gradient = jax.value_and_grad(compute_loss)(weights, batch)
        return weights - learning_rate * gradient, {"loss": loss}

    return sweep_rates(gt.Algorithm(regression.init, take_step), **options)


def find_root(weights, scale):
    def compute_residual(y, target):
        return y**3 + scale * y - target

    return optx.root_find(compute_residual, optx.Newton(1e-5, 1e-5), jnp.ones(3), weights)


def solve_least_squares(weights, scale):
    solver = optx.LevenbergMarquardt(1e-4, 1e-4)
    return optx.least_squares(lambda y, _: scale * MATRIX @ y - weights, solver, jnp.ones(3))


def find_fixed_point(weights, scale):
    solver = optx.FixedPointIteration(1e-5, 1e-5)
    return optx.fixed_point(lambda y, _: scale * jnp.tanh(y) / 5 + weights, solver, jnp.ones(3))


def solve_linear_system(weights, scale):
    operator = lx.FunctionLinearOperator(lambda y: scale * MATRIX @ y + weights**2 * y, weights)
    return lx.linear_solve(operator, weights)


def make_implicit_loss(solve):
    return lambda weights, batch, scale=1.0: jnp.sum((solve(weights, scale).value - 1) ** 2)


@pytest.mark.parametrize(
    ("solve", "kind", "trial_count"),
    [
        pytest.param(solve, *case, marks=() if (solve, *case) == (find_root, "task", 16) else slow)
        for solve in (find_root, solve_least_squares, find_fixed_point, solve_linear_system)
        for case in (("task", 1), ("task", 16), ("algorithm", 16))
    ],
)
def test_a_loss_calls_a_solver(solve, kind, trial_count):
    compute_loss = make_implicit_loss(solve)
    result = sweep_loss(compute_loss, kind, trial_count=trial_count)
    np.testing.assert_allclose(result.loss[-1, 0], run_gradient_descent(compute_loss), rtol=1e-4)


@slow
@pytest.mark.filterwarnings("ignore:`scale` goes into the loss")
@pytest.mark.parametrize("solve", [find_root, solve_linear_system])
def test_a_solver_reads_a_swept_hyperparameter(solve):
    task = gt.Task(regression.init, make_implicit_loss(solve))
    result = gt.sweep(task, gt.sgd(RATES[-1]), {"scale": [1.5, 2.5]}, steps=STEPS)
    for losses, scale in zip(result.loss[:, 0], [1.5, 2.5]):
        expected = run_gradient_descent(lambda *x, scale=scale: task.loss(*x, scale))
        np.testing.assert_allclose(losses, expected, rtol=1e-4)


def test_an_operator_is_traced_with_its_current_closure_and_refused_if_impure():
    def sweep_operator(get_diagonal):
        def compute_loss(weights, batch):
            diagonal = get_diagonal()
            operator = lx.FunctionLinearOperator(
                lambda y: diagonal * weights * y, weights, lx.diagonal_tag
            )
            return lx.linear_solve(operator, jnp.ones(3), throw=False).value.sum()

        return gt.sweep(gt.Task(lambda key: jnp.ones(3), compute_loss), gt.sgd(0.1), steps=1)

    for value in 1, 4:
        result = sweep_operator(lambda value=value: np.full(3, value, np.float32))
        assert result.loss.item() == pytest.approx(3 / value)
    random = np.random.default_rng(0)
    with pytest.raises(ValueError, match="not pure"):
        sweep_operator(lambda: random.random(3, np.float32))


@slow
@pytest.mark.parametrize("name", ["find_root", "solve_least_squares", "solve_linear_system"])
def test_a_solver_has_the_same_fingerprint_in_every_process(name, tmp_path):
    code = (
        "import sys, test_valid_jax as t\n"
        f"t.sweep_loss(t.make_implicit_loss(t.{name}), 'task', checkpoint=sys.argv[1])"
    )
    for seed in "1", "2":
        environment = os.environ | {"PYTHONHASHSEED": seed, "PYTHONPATH": os.pathsep.join(sys.path)}
        subprocess.run([sys.executable, "-c", code, tmp_path / seed], env=environment, check=True)
    first, second = ((tmp_path / seed / "code.json").read_text() for seed in "12")
    assert "loss, data or optimizer" in first and first == second


def make_sam(learning_rate, opaque_mode=False):
    ascent = optax.chain(optax.contrib.normalize(), optax.sgd(0.1))
    return optax.contrib.sam(optax.sgd(learning_rate, 0.5), ascent, opaque_mode=opaque_mode)


def make_lookahead(learning_rate):
    return optax.lookahead(optax.sgd(learning_rate, 0.5), 3, 0.5)


def chain_after_clipping(make_optimizer):
    return lambda learning_rate: optax.chain(optax.clip(1.0), make_optimizer(learning_rate))


OPTIMIZERS = {
    "sam": make_sam,
    "opaque sam": chain_after_clipping(lambda rate: make_sam(rate, opaque_mode=True)),
    "sophia": lambda learning_rate: optax.contrib.sophia(learning_rate, gamma=5, update_interval=2),
    "lookahead": chain_after_clipping(make_lookahead),
}


def run_plain_loop(name, tx, params, opt_state, batches):
    """Return the parameters after these batches, calling `tx` as optax documents."""

    @jax.jit
    def take_step(params, opt_state, batch):
        def compute_gradient(weights, _=None):
            return jax.grad(regression.loss)(weights, batch)

        extra = {
            "opaque sam": {"grad_fn": compute_gradient},
            "sophia": {"obj_fn": lambda weights: regression.loss(weights, batch)},
        }
        gradient = compute_gradient(params.fast if name == "lookahead" else params)
        updates, opt_state = tx.update(gradient, opt_state, params, **extra.get(name, {}))
        return optax.apply_updates(params, updates), opt_state

    for batch in batches:
        params, opt_state = take_step(params, opt_state, batch)
    return params


@trial_counts
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_trains_and_continues_as_in_a_plain_loop(name, trial_count, caplog):
    best = sweep_rates(regression.create_task(), OPTIMIZERS[name], trial_count=trial_count).best
    assert not caplog.records
    params, batches = regression.init(jax.random.key(0)), list(regression.iter_batches(STEPS + 2))
    tx = OPTIMIZERS[name](**best.hyperparams)
    opt_state = tx.init(params)
    if name == "lookahead":
        params = optax.LookaheadParams.init_synced(params)
    expected = run_plain_loop(name, tx, params, opt_state, batches[:STEPS])
    scored = expected.slow if name == "lookahead" else expected
    if name == "sam":
        scored = run_plain_loop(name, tx, params, opt_state, batches[: STEPS - STEPS % 2])
    np.testing.assert_allclose(best.params, scored, rtol=1e-4)
    assert best.score == pytest.approx(float(regression.loss(scored, (X, Y))), rel=1e-4)
    continued = run_plain_loop(name, best.tx, best.trained_params, best.opt_state, batches[STEPS:])
    expected = run_plain_loop(name, tx, params, opt_state, batches)
    np.testing.assert_allclose(continued, expected, rtol=1e-4)


@slow
def test_these_optimizers_are_tuned_together_and_leave_a_frozen_leaf_alone():
    def make_decaying_lookahead(learning_rate):
        return optax.lookahead(optax.adamw(learning_rate, weight_decay=0.5), 2, 0.5)

    task = gt.Task(
        lambda key: {"weights": regression.init(key), "frozen": jnp.ones(2)},
        lambda params, batch: regression.loss(params["weights"], batch),
        regression.DATA,
    )
    result = gt.tune(task, steps=20, optimizers=OPTIMIZERS | {"decaying": make_decaying_lookahead})
    for trial in result.leaders.values():
        run = result.run(trial)
        np.testing.assert_array_equal(run.params["frozen"], 1)
        if trial == result.leaders["decaying"]:
            actual = gt.sweep(task, run.tx, steps=run.step).best.params["weights"]
            np.testing.assert_allclose(actual, run.trained_params.slow["weights"], rtol=1e-4)


def test_an_error_inside_an_update_is_not_hidden():
    def update(gradients, state, params, *, grad_fn):
        raise ValueError("grad_fn gave a bad value")

    tx = optax.GradientTransformationExtraArgs(lambda params: (), update)
    with pytest.raises(ValueError, match="bad value"):
        gt.sweep(regression.create_task(), tx, steps=1)


@trial_counts
@pytest.mark.parametrize("kind", ["task", "algorithm"])
def test_a_closed_over_ref_is_read_at_its_current_value(kind, trial_count):
    table, scale = jax.new_ref(jnp.asarray(X)), jax.new_ref(1.0)

    def compute_loss(weights, batch):
        errors = jax.lax.map(lambda row: table[row] @ weights, jnp.arange(len(Y))) - Y
        return scale[...] * jnp.mean(errors**2)

    results = []
    for value in 1.0, 2.0:
        scale[...] = value
        results.append(sweep_loss(compute_loss, kind, trial_count=trial_count))
        np.testing.assert_allclose(
            results[-1].loss[-1, 0], run_gradient_descent(compute_loss), rtol=1e-4
        )
    with pytest.raises(ValueError, match="has changed"):
        results[0].extend(seeds=2)


@pytest.mark.parametrize("write", [jax.ref.set, jax.ref.addupdate])
def test_a_closed_over_ref_that_is_written_is_refused(write):
    count = jax.new_ref(0)

    def compute_loss(weights, batch):
        jax.jit(lambda: write(count, ..., 1))()
        return weights.sum()

    with pytest.raises(ValueError, match=r"writes to a jax.Ref of int32\[\].*init"):
        sweep_loss(compute_loss, "task")
    assert count[...] == 0


def test_a_parameter_that_the_loss_writes_is_refused():
    def compute_loss(weights, batch):
        weights[...] *= 0.5
        return weights[...].sum()

    task = gt.Task(lambda key: jax.new_ref(jnp.ones(3)), compute_loss)
    with pytest.raises(ValueError, match="among its parameters.*`state`"):
        gt.sweep(task, gt.sgd(0.1), steps=1)


@trial_counts
def test_a_step_updates_the_refs_of_its_train_state(trial_count):
    def take_step(weights, batch, learning_rate):
        loss, gradient = jax.value_and_grad(regression.loss)(weights[...], (X, Y))
        weights[...] -= learning_rate * gradient
        return weights, {"loss": loss}

    algorithm = gt.Algorithm(lambda key: jax.new_ref(regression.init(key)), take_step)
    result = sweep_rates(algorithm, trial_count=trial_count)
    losses, weights, _ = regression.run_numpy_sgd(RATES[-1], 0, STEPS, [(X, Y)] * STEPS)
    np.testing.assert_allclose(result.loss[-1, 0], losses, rtol=1e-4)
    np.testing.assert_allclose(result.best.train_state[...], weights, rtol=1e-4)


def test_a_write_to_a_ref_that_depends_on_a_hyperparameters_type_is_noticed():
    def take_step(total, batch, amount):
        total[...] += amount if isinstance(amount, float) else 0.0
        return total, {"loss": total[...]}

    algorithm = gt.Algorithm(lambda key: jax.new_ref(jnp.zeros(())), take_step)
    assert gt.sweep(algorithm, trials={"amount": [1.0, 2.0]}, steps=1).score.tolist() == [1, 2]


class Network(nnx.Module):
    def __init__(self, key):
        rngs = nnx.Rngs(key)
        self.norm, self.linear = nnx.BatchNorm(3, rngs=rngs), nnx.Linear(3, 1, rngs=rngs)
        self.dropout = nnx.Dropout(0.2, rngs=rngs)

    def __call__(self, batch):
        return jnp.mean((self.linear(self.dropout(self.norm(batch[0])))[:, 0] - batch[1]) ** 2)


def make_network_task():
    graph = nnx.graphdef(Network(0))

    def compute_loss(params, batch, state):
        model = nnx.merge(graph, params, state, copy=True)
        return model(batch), nnx.state(model, nnx.Not(nnx.Param))

    return gt.Task(lambda key: nnx.state(Network(key), nnx.Param, ...), compute_loss, [(X, Y)])


@trial_counts
def test_nnx_variables_that_are_refs_train_as_arrays_do(trial_count):
    task = make_network_task()
    params, state = task.init(jax.random.key(0))
    differentiated, losses = jax.jit(jax.value_and_grad(task.loss, has_aux=True)), []
    for _ in range(STEPS):
        (loss, state), grads = differentiated(params, (X, Y), state)
        params = jax.tree.map(lambda x, y: x - RATES[-1] * y, params, grads)
        losses.append(loss)

    with nnx.var_defaults(ref=True):
        task = dataclasses.replace(make_network_task(), validation=gt.minibatches((X, Y), 25))
        result = sweep_rates(task, gt.sgd, trial_count=trial_count)
    np.testing.assert_allclose(result.loss[-1, 0], losses, rtol=1e-4)
    actual = result.run(trial_count - 1).state["norm"]["mean"]
    np.testing.assert_allclose(actual[...], state["norm"]["mean"][...], rtol=1e-4)
