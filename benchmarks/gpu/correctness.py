"""The test suite on a GPU, and checks that need a real one. All of them run concurrently."""

import contextlib
import functools
import os
import signal
import subprocess
import sys
import tempfile
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np

import gradtransforms as gt
from benchmarks.gpu import cases
from benchmarks.gpu.cases import QUICK_CASE, SweepCase
from benchmarks.gpu.processes import SHARED_DEVICE, MeasurementError, run_isolated
from benchmarks.timing import Row
from gradtransforms.execution import resource_limits

TEST_PATHS = [
    "tests/study/test_against_a_plain_loop.py",
    "tests/storage/test_checkpoints.py",
    "tests/study/test_results.py",
    "tests/search",
    "tests/optimizers/test_muon.py",
    "tests/optimizers/test_soap.py",
    "tests/optimizers/test_trajectories.py",
]
# The tests' tolerances assume float32 products, and a GPU's default is TensorFloat-32.
TEST_ENVIRONMENT = SHARED_DEVICE | {"JAX_DEFAULT_MATMUL_PRECISION": "highest"}
SHUTDOWN_SECONDS = 15
MEMORY_FRACTION = 0.02


def get_device():
    return jax.default_backend(), jax.devices()[0].device_kind


def run_tests(paths, timeout, deadline):
    """Run pytest with its output on stderr, and return its summary line."""
    timeout = min(timeout, deadline - time.monotonic() - SHUTDOWN_SECONDS)
    if timeout <= 0:
        raise MeasurementError("not started before --timeout")
    worker_count = min(16, resource_limits.get_cpu_count()) * 3 // 4
    command = [sys.executable, "-m", "pytest", f"-n{worker_count}", "-vv", "--tb=short"]
    command += ["--maxschedchunk=2", "--durations=20", *paths]
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(
            command,
            cwd=Path(__file__).parents[2],
            env=os.environ | TEST_ENVIRONMENT,
            stdout=log,
            stderr=subprocess.STDOUT,
            process_group=0,
        )
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(timeout)
            if timed_out := process.poll() is None:
                process.send_signal(signal.SIGINT)  # pytest then reports the finished tests
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(SHUTDOWN_SECONDS)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        log.seek(0)
        output = log.read()
    print(output, file=sys.stderr, flush=True)
    summary = output.strip().rpartition("\n")[2].strip("= ")
    if timed_out:
        raise MeasurementError(f"timed out after {timeout:.0f} s: {summary}")
    if process.returncode:
        raise MeasurementError(summary)
    return summary


def run_evaluated_sweep(case, task, optimizer_name, **options):
    with warnings.catch_warnings(action="ignore"):
        optimizer = getattr(gt, optimizer_name)
        return case.run_sweep(task, optimizer, eval_every=case.step_count // 4, **options)


def interrupt_sweep(case, optimizer_name, checkpoint_directory):
    """Return the scores of two uninterrupted sweeps, and leave a checkpoint of half a third."""

    def interrupt_halfway(trial, seed, step, metrics):
        if step >= case.step_count // 2:
            raise KeyboardInterrupt

    task = case.build_workload().task()
    run_sweep = functools.partial(run_evaluated_sweep, case, task, optimizer_name)
    scores = run_sweep().score, run_sweep().score
    with contextlib.suppress(KeyboardInterrupt):
        run_sweep(checkpoint=checkpoint_directory, callback=interrupt_halfway)
    return scores


def resume_sweep(case, optimizer_name, checkpoint_directory):
    """Return the resumed scores, those of `result.run`, and the number of its warnings."""
    task = case.build_workload().task()
    run_evaluated_sweep(case, task, optimizer_name, checkpoint=checkpoint_directory)
    result = run_evaluated_sweep(case, task, optimizer_name, checkpoint=checkpoint_directory)
    with warnings.catch_warnings(record=True, action="always") as caught:
        retrained_scores = [result.run(trial).score for trial in range(case.trial_count)]
    warning_count = sum(warning.category is UserWarning for warning in caught)
    return result.score, np.array(retrained_scores), warning_count


def format_difference(actual, expected):
    return f"{np.nanmax(abs(actual / expected - 1)):.1e}"


def check_resuming(case, optimizer_name, **limits):
    """Resume in a second process, whose autotuner may choose other kernels."""
    with tempfile.TemporaryDirectory() as directory:
        run = functools.partial(run_isolated, environment=SHARED_DEVICE, **limits)
        expected, repeated = run(interrupt_sweep, case, optimizer_name, directory)
        resumed, retrained, warning_count = run(resume_sweep, case, optimizer_name, directory)
    return (
        f"largest relative change of a score: repeated {format_difference(repeated, expected)}, "
        f"resumed {format_difference(resumed, expected)}, `result.run` "
        f"{format_difference(retrained, resumed)} with {warning_count} warnings"
    )


def run_oversized_sweep(case):
    with warnings.catch_warnings(action="ignore"):
        result = case.run_sweep(case.build_workload().task())
    stats = jax.devices()[0].memory_stats() or {}
    peak, limit = (stats.get(key, np.nan) / 1e9 for key in ("peak_bytes_in_use", "bytes_limit"))
    return f"{np.isfinite(result.score).sum()} finite scores; peak {peak:.2f} GB of {limit:.2f} GB"


def check_oversized_sweep(case, **limits):
    """Sweep more trials than fit at once, in a small fraction of the device's memory."""
    environment = {"XLA_PYTHON_CLIENT_MEM_FRACTION": str(MEMORY_FRACTION)}
    return run_isolated(run_oversized_sweep, case, environment=environment, **limits)


def report_result(name, future):
    yield Row(name, note=future.result())


def list_checks(options):
    limits = {"timeout": options.test_timeout, "deadline": options.deadline}
    transformer = functools.partial(cases.describe_transformer, options.data)
    test_paths = options.tests
    resumed_cases = [
        (SweepCase(*transformer(64, 1, 32, 16), 4, 400), "adam"),
        (SweepCase(*cases.describe_convnet(16), 4, 400), "muon"),
        (SweepCase(*cases.PHYSICS_INFORMED, 4, 400), "soap"),
    ]
    oversized_cases = [
        SweepCase(*cases.describe_mlp(2048, 3), 48, 32),  # limited by the optimizer state
        SweepCase(*transformer(128, 1, 128, 64), 48, 32),  # limited by the activations
    ]
    if options.quick:
        test_paths = ["tests/optimizers/test_worked_values.py"]
        resumed_cases, oversized_cases = [(QUICK_CASE, "adam")], [QUICK_CASE]

    checks = {"pytest": (run_tests, test_paths)}
    for case, optimizer_name in resumed_cases:
        checks[f"Resuming {case}, {optimizer_name}"] = check_resuming, case, optimizer_name
    for case in oversized_cases:
        checks[f"{case}, in {MEMORY_FRACTION:.0%} of memory"] = check_oversized_sweep, case
    checks = {name: check for name, check in checks.items() if options.only in name}
    with ThreadPoolExecutor(max(1, resource_limits.get_cpu_count() // 2)) as pool:
        futures = {name: pool.submit(*check, **limits) for name, check in checks.items()}
        for name, future in futures.items():
            yield name, functools.partial(report_result, name, future)
