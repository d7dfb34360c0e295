"""An accelerator whose allocator reports no statistics, as a CPU device's does."""

import ctypes
import types

import jax
import jax.numpy as jnp
import pytest

import gradtransforms as gt
from gradtransforms.execution import resource_limits

TRIALS = {"learning_rate": [0.01, 0.03, 0.1, 0.2]}


@pytest.fixture
def install_cuda_driver(monkeypatch):
    """Mock an accelerator. Call it with the driver's free bytes, or None for no driver."""
    monkeypatch.setattr(resource_limits, "is_accelerator", lambda device: True)
    load_library = ctypes.CDLL

    def install_driver(free_bytes):
        def get_memory_info(free_pointer, total_pointer):
            free_pointer.contents.value = total_pointer.contents.value = free_bytes
            return 0

        def load_mock(name, *arguments, **options):
            if "libcuda" not in str(name):
                return load_library(name, *arguments, **options)
            if free_bytes is None:
                raise OSError(f"{name}: cannot open shared object file")
            names = "DeviceGet DevicePrimaryCtxRetain CtxPushCurrent_v2 CtxPopCurrent_v2"
            functions = {f"cu{name}": lambda *arguments: 0 for name in names.split()}
            return types.SimpleNamespace(
                **functions,
                cuDevicePrimaryCtxRelease_v2=lambda device: 0,
                cuMemGetInfo_v2=get_memory_info,
            )

        monkeypatch.setattr(ctypes, "CDLL", load_mock)

    with jax.default_device(jax.devices()[0]):
        yield install_driver


def create_task(parameter_count):
    return gt.Task(lambda key: jnp.ones(parameter_count), lambda weights, batch: weights[0] ** 2)


def test_the_limit_is_the_free_memory_that_the_driver_reports(install_cuda_driver):
    install_cuda_driver(5_000_000)
    with pytest.raises(MemoryError, match="only 5.00MB of memory is free"):
        gt.sweep(create_task(2**21), gt.sgd(0.1), steps=1)


def test_without_a_driver_runs_train_one_at_a_time_with_a_warning(install_cuda_driver):
    install_cuda_driver(None)
    with pytest.warns(UserWarning, match="one at a time"):
        result = gt.sweep(create_task(2**18), gt.sgd, TRIALS, steps=2)
    assert result.best.params[0] == pytest.approx(0.6**2)
