import os

import hypothesis
import jax
import matplotlib
import pytest

from gradtransforms.execution import batch_width, resource_limits
from gradtransforms.execution.compilation_cache import Compiler
from gradtransforms.execution.jobs import BatchConfig

jax.config.update("jax_num_cpu_devices", int(os.environ.get("JAX_NUM_CPU_DEVICES", 2)))
# Most of the tests' time is compilation.
jax.config.update("jax_disable_most_optimizations", True)
matplotlib.use("agg")

hypothesis.settings.register_profile(
    "quick", max_examples=20, deadline=None, derandomize=True, database=None
)
hypothesis.settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def compilation_cache_directory(tmp_path_factory):
    """Many tests compile the same programs. Each worker starts with an empty cache of its own."""
    jax.config.update("jax_compilation_cache_dir", str(tmp_path_factory.mktemp("executables")))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.fixture
def xla_optimizations():
    """Compile as users do. The code that rounds must withstand XLA's optimizations."""
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture
def compilations():
    """Grows by one for each program that XLA compiles."""
    seen = []

    def listen(event, duration, **_):
        if event.endswith("backend_compile_duration"):
            seen.append(duration)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture
def free_memory(monkeypatch):
    """Call it to stand in for a machine with only so many bytes free."""
    return lambda size: monkeypatch.setattr(
        resource_limits, "get_available_memory", lambda device=None: size
    )


@pytest.fixture
def accelerator(monkeypatch, free_memory):
    """Let one CPU device stand in for an accelerator."""
    monkeypatch.setattr(resource_limits, "is_accelerator", lambda device: True)
    free_memory(2**30)
    with jax.default_device(jax.devices()[0]):
        yield


@pytest.fixture
def set_batch_config(monkeypatch):
    """Call it to fix how many runs each vmap trains."""

    def set_config(*fields):
        monkeypatch.setattr(batch_width, "select_batch_config", lambda *_: BatchConfig(*fields))

    return set_config


@pytest.fixture
def capture_training_loop(monkeypatch):
    """Call it with a sweep, to get its training loop's function, constants and argument types."""

    class Captured(Exception):
        pass

    def raise_on_loop(compiler, function, constants, examples, *args, **options):
        if "donate_argnums" in options:
            raise Captured(function, constants, examples)
        return compile_function(compiler, function, constants, examples, *args, **options)

    def capture_loop(run_sweep):
        with pytest.raises(Captured) as caught:
            run_sweep()
        return caught.value.args

    compile_function = Compiler.compile_function
    monkeypatch.setattr(Compiler, "compile_function", raise_on_loop)
    return capture_loop
