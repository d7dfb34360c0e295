"""Trains one run, and keeps its parameters after every step."""

import contextlib
import dataclasses
import functools
from typing import Any

import jax
import numpy as np

from gradtransforms.data.arrays import count_bytes, remove_first_axis
from gradtransforms.data.streams import IterableSource
from gradtransforms.execution import resource_limits
from gradtransforms.execution.backends import select_backend
from gradtransforms.execution.traced_algorithm import TracedAlgorithm
from gradtransforms.tracing.jaxpr_analysis import TracedFunction
from gradtransforms.training.binding import bind_algorithm
from gradtransforms.training.context import AlgorithmContext, open_training_source
from gradtransforms.training.definitions import GradientAlgorithm
from gradtransforms.training.interface import Arrays, BoundAlgorithm, Int

_DEBUG_FLAGS = "jax_disable_jit", "jax_debug_nans", "jax_debug_infs"


def get_active_debug_flags() -> list[str]:
    return [flag for flag in _DEBUG_FLAGS if getattr(jax.config, flag)]


def record_trajectory(
    task: GradientAlgorithm, step_count: int, seed: int
) -> tuple[Any, np.ndarray]:
    """Return the parameters with a leading axis for the start and each step, and the losses."""
    with contextlib.ExitStack() as cleanup:
        task = dataclasses.replace(task, evaluate=None, validation=None, aggregate=None)
        source = open_training_source(task.data, 1, step_count, cleanup)
        functions = bind_algorithm(AlgorithmContext(task, source), {"steps": step_count})
        if get_active_debug_flags():
            model, functions.specs = functions.create_model({}, seed)
            arrays, functions.specs = functions.start_run(model, {})
            run_steps = functools.partial(_run_steps_eagerly, functions)
        else:
            algorithm = TracedAlgorithm(functions, {}, select_backend())
            algorithm.assert_pure()
            byte_count = 2 * step_count * count_bytes(functions.specs["params"].types)
            resource_limits.check_available_memory(byte_count, f"A path of {step_count:,} steps")
            model = _call_compiled(algorithm.create, {}, np.int32(seed))
            arrays, run_steps = _call_compiled(algorithm.start, model, {}), _compile_scan(algorithm)

        params, losses, size = [[x[None] for x in arrays["params"]]], [], source.get_window_size(1)
        for first in range(0, step_count, size):
            for start, stop, entries in source.read_window([seed], first, first + size):
                steps = np.arange(start, min(stop, step_count), dtype=np.int32)
                index = (steps - first, 0) if source.is_seeded else steps - first
                entries = jax.tree.map(lambda x, index=index: x[index], entries)
                arrays, outputs = run_steps(arrays, np.int32(seed), steps, entries)
                params.append(outputs[0])
                losses.append(outputs[1])
            if isinstance(source, IterableSource):
                source.release_batches(first + size)
    stacked = jax.device_put(list(map(np.concatenate, zip(*params))))
    return functions.specs["params"].unflatten_tree(stacked), np.concatenate(losses)


def _call_compiled(traced: TracedFunction, *arguments: Any) -> Arrays:
    return jax.jit(lambda *x: traced(*x)[0])(traced.constants, *arguments)


def _compile_scan(algorithm: TracedAlgorithm) -> Any:
    @jax.jit
    def scan_steps(constants: Any, arrays: Arrays, seed: Int, steps: Any, entries: Any) -> Any:
        traced = algorithm.trace_step(remove_first_axis(entries))

        def loop_body(arrays: Arrays, inputs: Any) -> Any:
            arrays, (loss, _) = traced(constants, arrays, {}, seed, *inputs)
            return arrays, (arrays["params"], loss)

        return jax.lax.scan(loop_body, arrays, (steps, entries))

    return lambda *x: scan_steps(algorithm.trace_step(remove_first_axis(x[-1])).constants, *x)


def _run_steps_eagerly(
    functions: BoundAlgorithm, arrays: Arrays, seed: Int, steps: np.ndarray, entries: Any
) -> Any:
    """Run the user's own Python, so that JAX's debugging stops in it."""
    outputs = []
    for i, step in enumerate(steps):
        entry = jax.tree.map(lambda x, i=i: jax.numpy.asarray(x[i]), entries)
        arrays, (loss, _) = functions.take_step(arrays, {}, seed, step, entry)
        outputs.append((arrays["params"], loss))
    return arrays, jax.tree.map(lambda *x: np.stack(x), *outputs)
