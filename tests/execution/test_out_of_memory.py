"""A batch of runs that exhausts its device's memory late in training."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import regression

import gradtransforms as gt

TRIALS = {"learning_rate": np.geomspace(1e-3, 0.05, 32)}
STEP_COUNT, FAILING_STEP = 320, 200
# A restart would repeat FAILING_STEP steps of every run.
MAX_RUN_STEPS = 32 * (STEP_COUNT + FAILING_STEP // 2)


@pytest.fixture(autouse=True)
def limit_cores(monkeypatch):
    """With many cores, each run would train alone."""
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1")


def create_task(failing_function, data, max_width):
    """Return a task, and lists of the `vmap` widths of its failures and of its training steps.

    From `FAILING_STEP` on, `failing_function` fails in a `vmap` over more than `max_width` runs.
    """
    failures, step_widths = [], []

    def allocate_memory(function_name, weights, step):
        def check_width(weights, step):
            width, step = np.size(weights) // 3, int(np.max(step))
            if function_name == failing_function and step >= FAILING_STEP and width > max_width:
                failures.append(width)
                raise MemoryError("RESOURCE_EXHAUSTED: Out of memory")
            if function_name == "loss":
                step_widths.append(width)
            return np.zeros(np.shape(weights), np.float32)

        output_type = jax.ShapeDtypeStruct(weights.shape, weights.dtype)
        operands = jax.lax.stop_gradient(weights), step
        return weights + jax.pure_callback(
            check_width, output_type, *operands, vmap_method="expand_dims"
        )

    def init(key):
        return regression.init(key), {"step": jnp.zeros((), int)}

    def compute_loss(weights, batch, state):
        weights = allocate_memory("loss", weights, state["step"])
        return regression.loss(weights, batch), {"step": state["step"] + 1}

    def evaluate(weights, state):
        weights = allocate_memory("evaluate", weights, state["step"])
        return regression.loss(weights, (regression.X, regression.Y))

    return gt.Task(init, compute_loss, data, evaluate), failures, step_widths


def run_sweep(task, **options):
    return gt.sweep(task, gt.sgd, TRIALS, steps=STEP_COUNT, eval_every=32, **options)


@pytest.mark.parametrize("failing_function", ["loss", "evaluate"])
def test_runs_on_a_generator_continue_from_their_last_step(failing_function):
    batches = regression.iter_batches(STEP_COUNT)
    task, failures, step_widths = create_task(failing_function, batches, max_width=8)
    evaluations = []
    result = run_sweep(task, callback=lambda *arguments: evaluations.append(arguments[:3]))
    assert failures and sum(step_widths) < MAX_RUN_STEPS
    assert len(evaluations) == len(set(evaluations)) == 32 * 10
    expected = run_sweep(regression.create_task(regression.iter_batches(STEP_COUNT)))
    regression.assert_same_result(result, expected, rtol=1e-3)


def test_runs_on_an_accelerator_continue_with_any_data(accelerator):
    task, failures, step_widths = create_task("loss", regression.DATA, max_width=16)
    result = run_sweep(task)
    assert failures and sum(step_widths) < MAX_RUN_STEPS
    regression.assert_same_result(result, run_sweep(regression.create_task()), rtol=1e-3)


def test_a_single_run_that_does_not_fit_raises():
    task, *_ = create_task("loss", regression.iter_batches(STEP_COUNT), max_width=0)
    with pytest.raises(jax.errors.JaxRuntimeError, match="RESOURCE_EXHAUSTED"):
        gt.sweep(task, gt.sgd(0.01), steps=STEP_COUNT)
