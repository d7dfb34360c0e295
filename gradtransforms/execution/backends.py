"""What depends on the kind of device: batch width, loop form, memory and synchronization.

A backend has one placement for each device, or a single one that is a mesh of such devices.
"""

import abc
import dataclasses
import math
from collections.abc import Callable, Collection, Sequence
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from gradtransforms.data.arrays import count_bytes
from gradtransforms.execution import resource_limits
from gradtransforms.execution.placement import Placement, list_placements
from gradtransforms.execution.state_store import take_run_rows
from gradtransforms.tracing.compiler_options import CompilerOptions, get_cpu_compiler_options
from gradtransforms.tracing.jaxpr_analysis import TracedFunction
from gradtransforms.training.interface import Arrays

_COARSE_TOLERANCE = 2e-2


class CostModel(NamedTuple):
    """Approximate costs in seconds. They decide whether another width is worth compiling."""

    per_operation: float
    per_byte: float
    per_compiled_operation: float
    per_multiplication: float = 2e-11
    """Within a matrix product."""


class Resources(NamedTuple):
    worker_count: int
    memory_budget: int
    """The bytes that all workers may use, once for their runs' arrays and once for temporaries."""


@dataclasses.dataclass(frozen=True)
class Backend(abc.ABC):
    """The defaults suit devices that share the host's memory and cores."""

    placements: Sequence[Placement]

    cost_model: ClassVar[CostModel]
    min_vmap_width: ClassVar[int] = 1
    """A narrower `vmap` is slower than one run after another."""
    warmup_trial_count: ClassVar[int] = 1
    """The trials to compile for before a round's size is known. Single runs suit any size."""

    @abc.abstractmethod
    def compute_max_width(self, function: TracedFunction, worker_bytes: int) -> int:
        """Return the widest `vmap` of `function` that is fast and certain to fit."""

    @abc.abstractmethod
    def get_loop_lengths(self, step: TracedFunction) -> list[int | None]:
        """Return the steps that one call may take, longest first. None is any number."""

    def compute_initial_width(self, step: TracedFunction, run_bytes: int, worker_bytes: int) -> int:
        """Return the widest batch to plan for, before anything is compiled."""
        return self.compute_max_width(step, worker_bytes)

    def filter_configs[T](self, configs: list[T], count_rounds: Callable[[T], float]) -> list[T]:
        """Return the batch configs to compare by cost, given each one's batches per worker."""
        return configs

    def needs_memory_check(self, step: TracedFunction, width: int, worker_bytes: int) -> bool:
        """Whether to compile `step` at `width`, and reduce `width` until that program fits."""
        return False

    def needs_backup(self, has_stream: bool) -> bool:
        """Whether to copy a batch before each chunk, to continue after running out of memory."""
        return has_stream  # the failure is rare, and other data allows a restart from step 0

    def can_start_chunk(self, placement: Placement, busy: Collection[Placement]) -> bool:
        """Whether `placement` takes another chunk while chunks run on the `busy` placements."""
        return True

    def get_compiler_options(self, bytes_accessed: float) -> CompilerOptions:
        return {}

    def plan_resources(self, run_bytes: int, temporary_bytes: int) -> Resources:
        """Plan for runs of this size, or raise `MemoryError`. Each placement gets one worker."""
        first, shards = self.placements[0], self._count_shards_in_memory()
        description = "One run's parameters, optimizer state and gradients"
        resource_limits.check_available_memory(2 * run_bytes * shards, description, first.device)
        free_bytes = min(resource_limits.get_available_memory(x.device) for x in self.placements)
        return Resources(len(self.placements), len(self.placements) * (free_bytes // shards) // 3)

    def _count_shards_in_memory(self) -> int:
        """Return how many of a run's shards occupy the same memory."""
        mesh = self.placements[0].mesh
        return 1 if mesh is None else len(mesh.local_devices)

    def estimate_step_seconds(self, step: TracedFunction, width: int) -> float:
        costs = self.cost_model
        return (
            costs.per_operation * step.operation_count
            + costs.per_byte * step.bytes_accessed * width
        )

    def select_step_seconds(self, step: TracedFunction, width: int, measured: float) -> float:
        """Return the step time that sizes a chunk. A mesh's processes must agree on it."""
        is_mesh = self.placements[0].mesh is not None
        return self.estimate_step_seconds(step, width) if is_mesh else measured

    def is_cheap_to_fetch(self, byte_count: int) -> bool:
        """Whether a transfer to the host is faster than compiling a program that avoids it."""
        return self.placements[0].mesh is None

    def extract_rows(
        self, arrays: Arrays, rows: np.ndarray, axis: tuple[int, ...], run_bytes: int
    ) -> Arrays:
        """Copy `rows` of a batch with the leading shape `axis`: to the host, or within a mesh."""
        placement = self.placements[0]

        def extract_sharded_rows(x: jax.Array) -> jax.Array:
            # A stored state is not sharded along the trial axis.
            spec = PartitionSpec(None, *x.sharding.spec[len(axis) :])  # type: ignore[attr-defined]
            x = x if axis else jnp.expand_dims(x, 0)
            return take_run_rows(jax.device_put(x, placement.get_sharding(spec)), rows)

        if placement.mesh is not None:
            return jax.tree.map(extract_sharded_rows, arrays)
        if self.is_cheap_to_fetch((math.prod(axis) - len(rows)) * run_bytes):
            return jax.tree.map(lambda x: np.asarray(x)[... if axis else None][rows], arrays)
        fetched = [jax.device_get(_take_row(arrays, row)) for row in rows]
        return jax.tree.map(lambda *parts: np.stack(parts), *fetched)

    def get_tolerance(self, traces: Sequence[TracedFunction]) -> float:
        """Return the relative error of rounding, when the compiler or the batch width changes."""
        return _COARSE_TOLERANCE if any(x.uses_low_precision for x in traces) else 1e-4

    @property
    def runs_in_lockstep(self) -> bool:
        """Whether other processes make the same calls in order, so no timing may decide one."""
        return self.placements[0].is_multi_process

    @property
    def process_count(self) -> int:
        """The processes that divide the trials among them. On a mesh, all train every run."""
        return jax.process_count() if self.placements[0].mesh is None else 1


class CpuBackend(Backend):
    """One batch for each core, each small enough for the core's cache."""

    cost_model = CostModel(15e-9, 4e-11, 2e-3)
    min_vmap_width = 4
    cache_bytes = 2**24

    def compute_max_width(self, function: TracedFunction, worker_bytes: int) -> int:
        # jaxlib can deadlock on two batches of matrix factorizations at once, and XLA's CPU
        # backend differentiates a batch of convolutions very slowly.
        if function.has_factorization or function.convolves:
            return 1
        width = min(worker_bytes, self.cache_bytes) // _count_run_bytes(function)
        return width if width >= self.min_vmap_width else 1

    def get_loop_lengths(self, step: TracedFunction) -> list[int | None]:
        # XLA's CPU backend differentiates a convolution very slowly inside a loop.
        return [1] if step.convolves else [None]

    def get_compiler_options(self, bytes_accessed: float) -> CompilerOptions:
        return get_cpu_compiler_options(bytes_accessed)

    def plan_resources(self, run_bytes: int, temporary_bytes: int) -> Resources:
        resources = super().plan_resources(run_bytes, temporary_bytes)
        if self.placements[0].mesh is not None:
            return resources
        memory_budget = resources.memory_budget // resources.worker_count  # the devices share it
        affordable = 3 * memory_budget // max(2 * (run_bytes + temporary_bytes), 1)
        worker_count = max(resource_limits.get_cpu_count(), resources.worker_count)
        return Resources(max(1, min(worker_count, affordable)), memory_budget)


class AcceleratorBackend(Backend):
    """One batch for each device, as wide as its memory allows."""

    cost_model = CostModel(1e-6, 1e-12, 1e-2, 1e-13)
    warmup_trial_count = 8
    loop_length = 16
    max_fetched_bytes = 2**24

    def compute_max_width(self, function: TracedFunction, worker_bytes: int) -> int:
        return max(worker_bytes // _count_run_bytes(function), 1)

    def get_loop_lengths(self, step: TracedFunction) -> list[int | None]:
        return [self.loop_length, 1]  # a loop of unknown length waits for the host at each step

    def compute_initial_width(self, step: TracedFunction, run_bytes: int, worker_bytes: int) -> int:
        return max(worker_bytes // max(run_bytes, 1), 1)  # the memory check then reduces it

    def filter_configs[T](self, configs: list[T], count_rounds: Callable[[T], float]) -> list[T]:
        min_rounds = min(map(count_rounds, configs))  # a narrower batch would be no faster
        return [config for config in configs if count_rounds(config) == min_rounds]

    def needs_memory_check(self, step: TracedFunction, width: int, worker_bytes: int) -> bool:
        return width > self.compute_max_width(step, worker_bytes)

    def needs_backup(self, has_stream: bool) -> bool:
        return True

    def can_start_chunk(self, placement: Placement, busy: Collection[Placement]) -> bool:
        return placement not in busy

    def _count_shards_in_memory(self) -> int:
        return 1

    def is_cheap_to_fetch(self, byte_count: int) -> bool:
        return super().is_cheap_to_fetch(byte_count) and byte_count <= self.max_fetched_bytes

    def get_tolerance(self, traces: Sequence[TracedFunction]) -> float:
        return _COARSE_TOLERANCE


@jax.jit
def _take_row(arrays: Arrays, row: jax.Array) -> Arrays:
    return jax.tree.map(lambda x: x[row], arrays)


def _count_run_bytes(function: TracedFunction) -> int:
    return max(function.intermediate_bytes, count_bytes(function.output), 1)


def select_backend(trial_axis: str | None = None) -> Backend:
    """Return the backend for the current mesh, or else for this process's devices."""
    placements = list_placements(trial_axis)
    is_accelerator = resource_limits.is_accelerator(placements[0].device)
    return (AcceleratorBackend if is_accelerator else CpuBackend)(placements)
