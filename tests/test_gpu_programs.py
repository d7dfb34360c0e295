"""What XLA's GPU compiler makes of our programs. It needs JAX's CUDA plugin, but no GPU."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import topologies

import gradtransforms as gt

pytestmark = pytest.mark.slow

H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 22 }
runtime_version { major: 13 minor: 0 }
gpu_device_info {
  cuda_compute_capability { major: 9 minor: 0 feature_extension: ACCELERATED_FEATURES }
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  registers_per_block_limit: 65536 registers_per_core_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472 l2_cache_size: 52428800
  device_memory_size: 85049802752 memory_bandwidth: 3352320000000
}
"""


@pytest.fixture(scope="module")
def compile_for_gpu():
    pytest.importorskip("jax_cuda13_plugin")
    topology = topologies.get_topology_desc("h100", "cuda", target_config=H100, topology="1x1x1")
    sharding = jax.sharding.make_single_device_sharding(topology.devices[0])

    def compile_function(function, *arguments, donate):
        def make_gpu_type(x):
            return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

        lowered = jax.jit(function, donate_argnums=donate).lower(
            *jax.tree.map(make_gpu_type, arguments)
        )
        return lowered.compile()

    # The other tests switch the optimizations off, and these are about their outcome.
    jax.config.update("jax_disable_most_optimizations", False)
    yield compile_function
    jax.config.update("jax_disable_most_optimizations", True)


def count_bytes(tree):
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))


@pytest.fixture
def measure_step_memory(compile_for_gpu):
    """Gives a donated step's use of memory, once it has seen all its buffers reused."""

    def measure_memory(tx, params, grads):
        def take_step(params, state, grads):
            updates, state = tx.update(grads, state, params)
            return gt.apply_updates(params, updates), state

        state = jax.eval_shape(tx.init, params)
        found = compile_for_gpu(take_step, params, state, grads, donate=(0, 1)).memory_analysis()
        assert found.alias_size_in_bytes >= count_bytes(params)
        return found

    return measure_memory


def make_layer(dtype):
    return {"w": jax.ShapeDtypeStruct((768, 768), dtype), "b": jax.ShapeDtypeStruct((768,), dtype)}


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize(
    "optimizer",
    [functools.partial(gt.sgd, momentum=0.9), gt.adagrad, gt.rmsprop, gt.adam, gt.adamw, gt.lion],
)
def test_an_elementwise_step_copies_no_matrix(optimizer, dtype, measure_step_memory):
    params = make_layer(dtype)
    memory = measure_step_memory(optimizer(0.1), params, params)
    assert memory.temp_size_in_bytes < count_bytes(params) / 10


@pytest.mark.parametrize("optimizer", [gt.sgd, gt.adagrad])
def test_a_sparse_step_copies_no_table(optimizer, measure_step_memory):
    table = jax.ShapeDtypeStruct((50_257, 768), jnp.float32)
    rows = gt.SparseRows(np.arange(64, dtype=np.int32), np.ones((64, 768), np.float32))
    memory = measure_step_memory(optimizer(0.1), table, rows)
    assert memory.temp_size_in_bytes < count_bytes(table) / 100


@pytest.mark.parametrize(("optimizer", "branches"), [(gt.adam, 0), (gt.muon, 0), (gt.soap, 1)])
def test_a_sweeps_loop_leaves_the_host_nothing_to_decide_but_soaps_refresh(
    optimizer, branches, compile_for_gpu, accelerator, capture_training_loop
):
    def init(key):
        return {"w": jax.random.normal(key, (16, 16))}

    data = gt.minibatches(np.ones((64, 16), np.float32), 8)
    task = gt.Task(init, lambda params, x: jnp.tanh(x @ params["w"]).mean(), data)
    trials = {"learning_rate": [0.01, 0.02, 0.04]}
    loop, constants, examples = capture_training_loop(
        lambda: gt.sweep(task, optimizer, trials, steps=100, seeds=2)
    )
    program, carry = compile_for_gpu(loop, constants, *examples, donate=1), examples[0]

    # The host reads a value back for each branch, and for each turn of a loop of unknown length.
    text = program.as_text()
    loops = re.findall(r" while\(.*", text)
    assert loops and all("known_trip_count" in loop for loop in loops)
    assert text.count(" conditional(") == branches
    assert program.memory_analysis().alias_size_in_bytes >= count_bytes(carry)
