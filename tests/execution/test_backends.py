"""Containers' and jobs' limits, and a stand-in for an accelerator."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import regression

import gradtransforms as gt
from gradtransforms.execution import resource_limits
from gradtransforms.execution.compilation_cache import PendingExecutable
from gradtransforms.execution.executor import Executor

GIB = 2**30
VERSION_2 = {
    "proc/self/cgroup": "0::/jobs/7/step",
    "sys/fs/cgroup/jobs/7/step/memory.max": "max",
    "sys/fs/cgroup/jobs/7/memory.max": 2 * GIB,
    "sys/fs/cgroup/jobs/7/memory.current": 2 * GIB - 1,
    "sys/fs/cgroup/jobs/7/memory.stat": f"anon 5\ninactive_file {GIB - 1}",
    "sys/fs/cgroup/jobs/7/cpu.max": "50000 100000",
}
VERSION_1 = {
    "proc/self/cgroup": "4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": 2 * GIB,
    "sys/fs/cgroup/memory/memory.usage_in_bytes": GIB,
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": 100000,
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": 100000,
}


@pytest.mark.parametrize("files", [VERSION_1, VERSION_2])
def test_a_containers_limits_are_respected(files, tmp_path, monkeypatch):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(text))
    monkeypatch.setattr(resource_limits, "ROOT", tmp_path)
    assert resource_limits.get_cpu_count() == 1
    task = gt.Task(lambda key: jnp.zeros(GIB // 4), lambda w, batch: w[0])
    with pytest.raises(MemoryError, match="only 1.07GB of memory is free"):
        gt.sweep(task, gt.sgd(0.1), steps=1)


def test_a_slurm_jobs_limits_are_respected(monkeypatch):
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1")
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "2048")
    assert resource_limits.get_cpu_count() == 1 and resource_limits.get_available_memory() < 2 * GIB


@pytest.fixture
def chunks(monkeypatch):
    """The batch width and the step count of each result that the executor yields."""
    sizes = []
    observe_results(
        monkeypatch, lambda x: sizes.append((x.job.batch_config.width, x.stop - x.start))
    )
    return sizes


def observe_results(monkeypatch, observe):
    wait_for_result = Executor.wait_for_result

    def wait_and_observe(*args):
        if (result := wait_for_result(*args)) is not None:
            observe(result)
        return result

    monkeypatch.setattr(Executor, "wait_for_result", wait_and_observe)


def assert_right(result, steps):
    rate = result.best.hyperparams["learning_rate"]
    losses, weights, _ = regression.run_numpy_sgd(rate, 0, steps)
    np.testing.assert_allclose(result.loss[result.best.trial, 0], losses, rtol=2e-3)
    np.testing.assert_allclose(result.best.params, weights, rtol=1e-4)


RATES = {"learning_rate": np.geomspace(1e-3, 0.1, 32)}


@pytest.mark.parametrize("prune", [False, True])
def test_an_accelerator_takes_each_step_once(prune, accelerator, chunks):
    result = gt.sweep(regression.create_task(), gt.sgd, RATES, steps=300, seeds=2, prune=prune)
    assert chunks[0][0] == 64 and sum(steps for _, steps in chunks) == 300
    assert_right(result, 300)


def test_batches_are_sized_by_their_compiled_memory(accelerator, chunks, free_memory):
    def loss(w, batch):  # its temporaries are far larger than its state
        return jnp.sin(jnp.outer(w[:1] + np.arange(200), np.ones(200)) @ np.eye(200)).mean()

    free_memory(2**21)
    gt.sweep(gt.Task(regression.init, loss), gt.sgd, RATES, steps=2)
    assert 1 < max(width for width, _ in chunks) <= 2**21 / (4 * 200**2)


def test_running_out_of_memory_reduces_the_batch_width(accelerator, chunks, monkeypatch):
    call = PendingExecutable.__call__

    def limited(program, *args):
        if any(x.shape[:1] > (8,) and x.shape[1:] == (3,) for x in jax.tree.leaves(args)):
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        return call(program, *args)

    monkeypatch.setattr(PendingExecutable, "__call__", limited)
    assert_right(gt.sweep(regression.create_task(), gt.sgd, RATES, steps=20), 20)
    assert {width for width, _ in chunks} == {8}


def test_only_the_leaders_models_leave_an_accelerator(accelerator, monkeypatch):
    fetched, extract = [], Executor.extract_states
    monkeypatch.setattr(
        Executor, "extract_states", lambda *x: fetched.append(len(x[1])) or extract(*x)
    )
    task = gt.Task(lambda key: jnp.ones(2**20), lambda w, batch: jnp.sum(w**2) / 2)
    rates = np.linspace(0.05, 0.95, 24)
    result = gt.sweep(task, gt.sgd, {"learning_rate": np.roll(rates, 5)}, steps=2)
    assert sum(fetched) <= 16
    for trial, rate in zip(result.ranking, rates[:-4:-1]):
        np.testing.assert_allclose(result.run(trial).params, (1 - rate) ** 2, rtol=1e-4)


def test_a_loader_is_read_ahead_while_the_device_trains(accelerator, monkeypatch):
    read, leads = [], []
    batches = (read.append(1) or batch for batch in regression.iter_batches(256))
    observe_results(monkeypatch, lambda result: leads.append(len(read) - result.start))
    gt.sweep(regression.create_task(batches), gt.sgd, RATES, steps=256)
    assert 64 < max(leads) <= 192


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("optimizer", [gt.adam, gt.muon, gt.soap])
def test_the_loop_lowers_with_a_fixed_length_no_callback_and_no_data(
    optimizer, platform, accelerator, capture_training_loop
):
    task = gt.problems.airfoil(width=4, depth=2)
    loop, constants, examples = capture_training_loop(
        lambda: gt.sweep(task, optimizer, RATES, steps=100, seeds=2)
    )
    examples = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), examples)
    text = jax.export.export(jax.jit(loop), platforms=[platform])(
        constants, *examples
    ).mlir_module()
    jaxpr = jax.make_jaxpr(loop)(constants, *examples)
    assert [equation.primitive.name for equation in jaxpr.eqns] == ["scan"]
    assert not re.search(r"custom_call @\w*callback|stablehlo.send", text)
    assert re.search(r"%arg\d+: tensor<8192x4xf32>", text)
    assert not re.search(r"stablehlo.constant.*tensor<8192", text)


def test_soap_is_batched_on_a_cpu_and_trains_as_it_does_alone(chunks, set_batch_config):
    task = gt.problems.airfoil(width=4, depth=1)
    trials = {"learning_rate": np.geomspace(1e-3, 1e-2, 16)}
    together = gt.sweep(task, gt.soap, trials, steps=30)
    assert min(width for width, _ in chunks) > 1
    set_batch_config(1)
    np.testing.assert_allclose(together.loss, gt.sweep(task, gt.soap, trials, steps=30).loss, 0.05)


def test_factorisations_are_not_batched_on_a_cpu(chunks):
    task = gt.Task(lambda key: jnp.eye(3), lambda w, batch: jnp.linalg.slogdet(w)[1])
    gt.sweep(task, gt.sgd, RATES, steps=1)
    assert {width for width, _ in chunks} == {1}
