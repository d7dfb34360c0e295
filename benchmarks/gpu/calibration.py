"""Measurements behind the constants and compiler options in `gradtransforms.execution.backends`."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.gpu import cases
from benchmarks.gpu.cases import QUICK_CASE, SweepCase
from benchmarks.gpu.processes import run_isolated
from benchmarks.gpu.sweeps import build_workload
from benchmarks.timing import Row, Timing, timed
from gradtransforms.execution import resource_limits
from gradtransforms.execution.backends import AcceleratorBackend
from gradtransforms.execution.executor import Executor

# The option replaces XLA's default list of commands, so that is repeated here.
_COMMANDS = "CONDITIONAL,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,DYNAMIC_SLICE_FUSION,FUSION"
XLA_OPTIONS = {
    "no autotuning": {"xla_gpu_autotune_level": 0},
    "no fusion autotuning": {"xla_gpu_experimental_enable_fusion_autotuner": False},
    "no Triton GEMM": {"xla_gpu_enable_triton_gemm": False},
    "WHILE": {"xla_gpu_enable_command_buffer": f"{_COMMANDS},WHILE,CONVOLUTION"},
    "CONVOLUTION": {"xla_gpu_enable_command_buffer": f"{_COMMANDS},CONVOLUTION"},
    "unrolled graph": {"xla_gpu_command_buffer_unroll_loops": True},
    "concurrent graph": {"xla_gpu_command_buffer_scheduling_mode": "CONCURRENT"},
}
ALLOCATORS = {
    "default": {},
    "no preallocation": {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"},
    "platform": {"XLA_PYTHON_CLIENT_ALLOCATOR": "platform"},
    "cuda_async": {"XLA_PYTHON_CLIENT_ALLOCATOR": "cuda_async"},
}


def profile_sweep(case, task):
    """A sweep's seconds, its best score, its traced step, and its fastest seconds per step."""
    with mock.patch.object(
        Executor, "submit_jobs", autospec=True, side_effect=Executor.submit_jobs
    ) as spy:
        seconds, result = timed(lambda: case.run_sweep(task))
    step = spy.call_args.args[1][0].algorithm.step
    step_seconds = np.max(result.seconds / result.steps) * case.trial_count
    return seconds, result.best.score, step, step_seconds


def time_with_options(case, option_names, loop_length):
    task = build_workload(case).task()
    xla_options = {key: x for name in option_names for key, x in XLA_OPTIONS[name].items()}
    with (
        mock.patch.object(AcceleratorBackend, "get_compiler_options", lambda *_: xla_options),
        mock.patch.object(AcceleratorBackend, "loop_length", loop_length),
    ):
        cold_seconds, score, *_ = profile_sweep(case, task)
        warm_seconds, *_, step_seconds = profile_sweep(case, task)
    note = f"warm {Timing(warm_seconds)}; step {Timing(step_seconds)}; best score {score:.4g}"
    return Timing(cold_seconds), note


def measure_options(name, *args, deadline):
    timing, note = run_isolated(time_with_options, *args, deadline=deadline, timeout=60)
    yield Row(name, timing, note=note)


def list_compiler_options(options):
    mlp = SweepCase(*cases.describe_mlp(128, 2), 64, 2048)
    convnet = SweepCase(*cases.describe_convnet(32), 16, 512)
    transformer = SweepCase(*cases.describe_transformer(options.data, 512, 2, 128, 32), 8, 64)
    no_tuning = ["no autotuning", "no Triton GEMM"]
    variants = [
        (case, names, 16)
        for case in (mlp, transformer, convnet)
        for names in ([], ["no Triton GEMM"], no_tuning, ["no autotuning"])
    ]
    variants += [
        (mlp, ["no Triton GEMM", "no fusion autotuning"], 16),
        (mlp, [*no_tuning, "WHILE"], 16),
        (mlp, [*no_tuning, "WHILE", "unrolled graph"], 16),
        (mlp, [*no_tuning, "concurrent graph"], 16),
        *((mlp, no_tuning, loop_length) for loop_length in (1, 4, 64)),
        (convnet, ["no Triton GEMM", "WHILE"], 16),
        (convnet, ["no Triton GEMM", "CONVOLUTION"], 16),
        (transformer, ["no Triton GEMM", "no fusion autotuning"], 16),
    ]
    for case, names, loop_length in [(QUICK_CASE, no_tuning, 16)] if options.quick else variants:
        name = f"{case}: {', '.join(names) or 'XLA defaults'}, loop of {loop_length}"
        arguments = name, case, names, loop_length
        yield name, functools.partial(measure_options, *arguments, deadline=options.deadline)


def estimate_costs(case):
    """Solve seconds per step = operations x a + bytes x width x b, from two widths."""
    task, narrow_case = build_workload(case).task(), case._replace(trial_count=2)
    profile_sweep(narrow_case, task)
    *_, narrow_seconds = profile_sweep(narrow_case, task)
    cold_seconds, *_ = profile_sweep(case, task)
    warm_seconds, _, step, wide_seconds = profile_sweep(case, task)
    byte_seconds = (wide_seconds - narrow_seconds) / (step.bytes_accessed * (case.trial_count - 2))
    operation_seconds = (
        narrow_seconds - 2 * step.bytes_accessed * byte_seconds
    ) / step.operation_count
    return (
        f"{step.operation_count} operations, {step.bytes_accessed:,} bytes; a step takes "
        f"{Timing(narrow_seconds)} at width 2 and {Timing(wide_seconds)} at {case.trial_count}; "
        f"seconds per operation {operation_seconds:.1e}, per byte {byte_seconds:.1e}, and to "
        f"compile an operation {(cold_seconds - warm_seconds) / step.operation_count:.1e}"
    )


def estimate_transfer_cost(size_bytes):
    """Compare a finiteness check on the host with compiling one for the device."""
    leaf = np.random.default_rng(0).standard_normal((8, size_bytes // (8 * 4 * 8)), np.float32)
    jax.block_until_ready(jax.jit(jnp.negative)(leaf))

    def time_on_new_arrays(function):
        arrays = jax.block_until_ready([jax.device_put(leaf) for _ in range(8)])
        return Timing(timed(lambda: function(arrays))[0])

    def count_non_finite(numpy, arrays):
        return sum(numpy.count_nonzero(~numpy.isfinite(x), 1) for x in arrays)

    def check_on_host(arrays):
        return count_non_finite(np, list(map(np.asarray, arrays)))

    host = Timing.of([time_on_new_arrays(check_on_host).seconds for _ in range(3)])
    device = time_on_new_arrays(jax.jit(functools.partial(count_non_finite, jnp)))
    return f"copy to the host and check {host}; compile and check on the device {device}"


def report_note(name, function, *args, **options):
    yield Row(name, note=run_isolated(function, *args, **options))


def list_costs(options):
    cost_cases = [
        SweepCase(*cases.describe_mlp(128, 2), 512, 512),
        SweepCase(*cases.PHYSICS_INFORMED, 512, 512),
        SweepCase(*cases.describe_transformer(options.data, 128, 2, 64, 32), 32, 128),
    ]
    report = functools.partial(report_note, deadline=options.deadline)
    for case in [QUICK_CASE] if options.quick else cost_cases:
        yield case.model_name, functools.partial(report, case.model_name, estimate_costs, case)
    for mebibytes in [1] if options.quick else [16, 64, 256]:
        name = f"{mebibytes} MiB in 8 leaves"
        yield name, functools.partial(report, name, estimate_transfer_cost, mebibytes * 2**20)


def describe_memory():
    device = jax.devices()[0]
    array = jax.block_until_ready(jax.device_put(np.ones(2**26, np.float32)))
    note = f"with {array.nbytes:,} bytes allocated, memory_stats() is {device.memory_stats()}"
    if device.platform == "gpu":
        driver_bytes = resource_limits._query_cuda_free_bytes(device.local_hardware_id)
        note += f"; the driver reports {driver_bytes} bytes free"
    return f"{note}; free_bytes is {resource_limits.get_available_memory(device):,}"


def list_allocators(options):
    for name, environment in list(ALLOCATORS.items())[: 1 if options.quick else None]:
        limits = {"deadline": options.deadline, "environment": environment}
        yield name, functools.partial(report_note, name, describe_memory, **limits)
