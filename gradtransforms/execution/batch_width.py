"""Chooses how many runs one `vmap` trains. No choice changes results by more than rounding."""

import math
from collections.abc import Collection

import jax
import numpy as np

from gradtransforms.execution.backends import Resources
from gradtransforms.execution.jobs import BatchConfig, Workload
from gradtransforms.execution.traced_algorithm import TracedAlgorithm


def select_batch_config(
    algorithm: TracedAlgorithm,
    workload: Workload,
    resources: Resources,
    compiled: Collection[BatchConfig],
    max_width: float,
) -> BatchConfig:
    """Return the fastest config for the workload, counting the time to compile a new one."""
    backend, step, (seed_count, stages, _) = algorithm.backend, algorithm.step, workload
    ideal = [
        _compute_ideal_config(algorithm, stage.trial_count, seed_count, resources, max_width)
        for stage in stages
    ]
    candidates = [config for config in [*compiled, *ideal] if config.width <= max_width]

    def count_rounds(config: BatchConfig, trial_count: int) -> float:
        return max(1, config.count_batches(trial_count, seed_count) / resources.worker_count)

    def estimate_seconds(config: BatchConfig) -> float:
        step_count = sum(count_rounds(config, x.trial_count) * x.step_count for x in stages)
        compile_seconds = backend.cost_model.per_compiled_operation * step.operation_count
        train_seconds = step_count * backend.estimate_step_seconds(step, config.width)
        return train_seconds + compile_seconds * (config not in compiled)

    first_count = stages[0].trial_count
    candidates = backend.filter_configs(candidates, lambda x: count_rounds(x, first_count))
    return min(candidates, key=estimate_seconds)


def _compute_ideal_config(
    algorithm: TracedAlgorithm,
    trial_count: int,
    seed_count: int,
    resources: Resources,
    limit: float,
) -> BatchConfig:
    backend, (worker_count, memory_budget) = algorithm.backend, resources
    placement, run_count = backend.placements[0], trial_count * seed_count
    worker_bytes = memory_budget // worker_count
    max_width = backend.compute_initial_width(algorithm.step, algorithm.run_bytes, worker_bytes)
    # Under `vmap`, only threefry draws for each key what it would draw for that key alone.
    uses_rbg = any(x.uses_rbg_prng for x in algorithm.traces)
    if uses_rbg and placement.trial_axis_size > 1:
        raise ValueError("trial_axis needs JAX's default random keys, threefry2x32.")
    if uses_rbg and any(x.dtype == np.uint32 for x in jax.tree.leaves(algorithm.types)):
        max_width = 1  # the state may hold keys
    if any("io_callback" in x.primitives for x in algorithm.traces):
        max_width = 1  # the rows that pad a batch would repeat its side effects
    max_width = int(min(max(max_width, 1) * placement.trial_axis_size, limit))
    round_count = math.ceil(run_count / (max_width * worker_count))
    width = math.ceil(run_count / (round_count * worker_count))
    can_mix = not uses_rbg and placement.can_mix_seeds and seed_count > 1
    single_seed_width = math.ceil(trial_count / math.ceil(trial_count / width))
    if (size := placement.trial_axis_size) > 1:
        return BatchConfig(
            math.ceil((width if can_mix else single_seed_width) / size) * size, can_mix
        )
    if width < backend.min_vmap_width:
        return BatchConfig(1)
    if can_mix and width > 1 and 4 * width > trial_count:
        return BatchConfig(width, True)
    return BatchConfig(single_seed_width)
