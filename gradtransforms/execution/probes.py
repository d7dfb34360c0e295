"""A few numbers that tell one algorithm from another, whatever was upgraded in between."""

from typing import Any

import jax
import numpy as np

from gradtransforms.data.streams import IterableSource
from gradtransforms.execution.context import ExecutionContext
from gradtransforms.execution.jobs import TrainingJob
from gradtransforms.execution.run_batch import RunBatch
from gradtransforms.execution.state_store import StackedRunState

PROBE_STEPS = 3


def _create_batch(
    context: ExecutionContext, job: TrainingJob, state: StackedRunState | None = None
) -> RunBatch:
    return context.create_batch(context.assign_batch_config(job, False), resume_state=state)


def _train_from_step(context: ExecutionContext, batch: RunBatch, start: int) -> np.ndarray:
    """Train an initial state for a few steps, and return its scalars by step and name."""
    algorithm, shift, scalars = batch.job.algorithm, 0, []

    def set_counter(x: jax.Array, template: jax.ShapeDtypeStruct) -> jax.Array:
        if template.shape or not jax.numpy.issubdtype(x.dtype, np.signedinteger):
            return x
        return batch.placement.put_array(np.full(x.shape, start).astype(x.dtype), x.sharding)

    batch.plan_calls(context.get_data_window(batch, 0), 1)  # compiles beside the initializers
    batch.arrays = batch.create_initial_state()
    if start:
        counters = map(algorithm.functions.select_counters, (batch.arrays, algorithm.types))
        batch.arrays |= jax.tree.map(set_counter, *counters)
    if isinstance(algorithm.source, IterableSource):  # its first window is used for any step
        start = shift = start - start % algorithm.source.get_window_size(1)
    batch.step = start
    for step in range(start, min(start + PROBE_STEPS, batch.job.step_count)):
        segments = context.get_data_window(batch, step - shift)
        shifted = [x._replace(start=x.start + shift, stop=x.stop + shift) for x in segments]
        calls = batch.plan_calls(shifted, step + 1)
        context.assert_pure(algorithm)
        scalars.append(batch.run_calls(calls)[0, 0])
    return np.array(scalars, float)


def _evaluate_arrays(batch: RunBatch, arrays: Any, averaged: bool, step: int) -> list[float]:
    evaluator = batch.get_evaluator(averaged, step)
    return evaluator.compute_metrics(arrays, step, batch.active_mask)[0].tolist()


def probe_first_steps(context: ExecutionContext, job: TrainingJob) -> np.ndarray:
    return _train_from_step(context, _create_batch(context, job), 0)


def evaluate_stored_run(
    context: ExecutionContext, job: TrainingJob, state: StackedRunState
) -> list[float]:
    batch = _create_batch(context, job, state)
    return _evaluate_arrays(batch, batch.arrays, job.averaged, batch.step)


def probe_late_steps(context: ExecutionContext, job: TrainingJob) -> dict[str, Any]:
    """Return scalars and metrics of a new run whose counters are set to where schedules act."""
    batch, step_count = _create_batch(context, job), job.step_count
    batch.get_evaluator(False, 0)  # compiles beside the other programs
    starts = step_count // 3, step_count - step_count // 8 - 1
    scalars = [_train_from_step(context, batch, start) for start in starts]
    return {
        "untrained": _evaluate_arrays(batch, batch.create_initial_state(), False, 0),
        "losses": scalars,
        "trained": _evaluate_arrays(batch, batch.arrays, False, 0),
    }
