"""A traced algorithm's functions, mapped over a batch of runs and compiled for one placement."""

import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gradtransforms.data.arrays import remove_first_axis
from gradtransforms.data.sources import Batches, apply_sharding_constraint
from gradtransforms.data.streams import get_shape_signature
from gradtransforms.execution.compilation_cache import Compiler, PendingExecutable
from gradtransforms.execution.evaluation.measures import Pass
from gradtransforms.execution.jobs import TrainingJob
from gradtransforms.execution.placement import Placement
from gradtransforms.tracing.jaxpr_analysis import INDEX, TracedFunction
from gradtransforms.training.hyperparams import Hyperparams, select_names
from gradtransforms.training.interface import Arrays, Int

type Carry = tuple[jax.Array, Arrays, jax.Array]
"""The step, the runs' arrays, and a ring buffer of each step's scalars."""


class PerRunArguments(NamedTuple):
    hyperparams: Hyperparams
    seed: Any
    seed_index: Any
    """The index of the seed's entries in a data window."""


class BatchExecutables:
    """Each is lowered on first use, which must be in the caller's thread."""

    def __init__(
        self, job: TrainingJob, placement: Placement, compiler: Compiler, worker_bytes: int
    ) -> None:
        algorithm, config = job.algorithm, job.batch_config
        self.algorithm, self.config, self.placement = algorithm, config, placement
        self._compiler, self._worker_bytes = compiler, worker_bytes
        self._run_count = job.workload.total_run_count
        self._cache: dict[Hashable, PendingExecutable] = {}
        self.loop_lengths = algorithm.backend.get_loop_lengths(algorithm.step)
        if self.loop_lengths[-1] not in (1, None):
            raise ValueError(
                f"get_loop_lengths must end in 1 or None, but gave {self.loop_lengths}."
            )
        make_type, axis = placement.make_abstract_array, config.axis
        seed_axis = axis * config.mixes_seeds
        self.array_types = self._make_types(algorithm.types, axis)
        hyperparams = {k: make_type(x, axis=axis) for k, x in algorithm.hyperparam_types.items()}
        self.argument_types = PerRunArguments(hyperparams, *[make_type(INDEX, axis=seed_axis)] * 2)
        self._argument_axes = PerRunArguments(0, *[0 if seed_axis else None] * 2)  # type: ignore[arg-type]
        shape = (config.max_chunk_steps, *axis, 1 + len(algorithm.step_metric_names))
        self.buffer_type = make_type(
            jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(float))
        )
        self._index_type = make_type(INDEX)
        # Runs that start alike share one model, and every width shares the program that makes it.
        self._models_differ = bool(seed_axis or (axis and algorithm.create.examples[0]))
        self._model_types = self._make_types(algorithm.create.output[0], axis * self._models_differ)

    def _make_types(self, types: Arrays, axis: tuple[int, ...]) -> Arrays:
        specs = select_names(self.algorithm.partition_specs, types)
        return jax.tree.map(
            lambda x, y: self.placement.make_abstract_array(x, y, axis), types, specs
        )

    def _vmap_runs(self, function: Callable[..., Any], *axes: Any) -> Callable[..., Any]:
        if not self.config.axis:
            return function
        name = None if self.placement.is_explicit else self.placement.trial_axis
        if name and any(x.has_shard_map_without(name) for x in self.algorithm.traces):
            name = None  # JAX would add it to the specs, where only manual axes are valid
        return jax.vmap(function, axes, axis_size=self.config.width, spmd_axis_name=name)

    def _shard_like(self, tree: Any, types: Any) -> Any:
        """On an explicit mesh, a result's type must have the requested sharding."""
        if not self.placement.is_explicit:
            return tree
        return jax.tree.map(lambda x, y: apply_sharding_constraint(x, y.sharding.spec), tree, types)

    def _map_runs(self, function: Callable[..., Any], *axes: Any) -> Callable[..., Any]:
        def call_batched(*arguments: Any) -> Any:
            try:
                return self._vmap_runs(function, *axes)(*arguments)
            except Exception:  # a primitive has no batching rule; any other error recurs below
                if not self.config.axis or self.placement.trial_axis_size > 1:
                    raise
            return _map_sequentially(function, axes, arguments, self.config.width)

        return call_batched

    def _compile_function(
        self,
        function: Callable[..., Any],
        traced: TracedFunction,
        examples: Any,
        output_types: Any,
        calls_per_run: float = 1,
        **options: Any,
    ) -> PendingExecutable:
        bytes_accessed = max(traced.bytes_accessed, 1) * calls_per_run * self._run_count
        options["compiler_options"] = self.algorithm.backend.get_compiler_options(bytes_accessed)
        options["out_shardings"] = jax.tree.map(lambda x: x.sharding, output_types)
        return self._compiler.compile_function(
            function, traced.constants, examples, self.placement, **options
        )

    def get_initializers(self) -> tuple[PendingExecutable, PendingExecutable]:
        """Return `(init's hyperparams, seed) -> model` and `(model, hyperparams) -> arrays`."""
        create, start, types = self.algorithm.create, self.algorithm.start, self.argument_types

        def create_models(constants: Any, hyperparams: Hyperparams, seed: jax.Array) -> Arrays:
            def create_model(*arguments: Any) -> Arrays:
                return create(constants, *arguments)[0]

            mapped = self._map_runs(create_model, 0, self._argument_axes.seed)
            models = (mapped if self._models_differ else create_model)(hyperparams, seed)
            return self._shard_like(models, self._model_types)

        def start_runs(constants: Any, models: Arrays, hyperparams: Hyperparams) -> Arrays:
            axis = 0 if self._models_differ else None
            mapped = self._map_runs(lambda *x: start(constants, *x)[0], axis, 0)
            return self._shard_like(mapped(models, hyperparams), self.array_types)

        if "start" not in self._cache:
            examples = select_names(types.hyperparams, create.examples[0]), types.seed
            self._cache["create"] = self._compile_function(
                create_models, create, examples, self._model_types
            )
            self._cache["start"] = self._compile_function(
                start_runs, start, (self._model_types, types.hyperparams), self.array_types
            )
        return self._cache["create"], self._cache["start"]

    def get_training_loop(self, window: Any, loop_length: int | None) -> PendingExecutable:
        """Return `(carry, arguments, window, stop) -> carry`."""
        if (key := (get_shape_signature(window), loop_length)) in self._cache:
            return self._cache[key]
        source, entry = self.algorithm.source, remove_first_axis(window)
        traced = self.algorithm.trace_step(remove_first_axis(entry) if source.is_seeded else entry)

        def train_runs(
            constants: Any, carry: Carry, arguments: PerRunArguments, window: Any, stop: jax.Array
        ) -> Carry:
            def step_single_run(arrays: Arrays, run: PerRunArguments, step: Int, entry: Any) -> Any:
                if source.is_seeded:
                    entry = _take(entry, run.seed_index) if self.config.mixes_seeds else entry[0]
                arrays, (loss, metrics) = traced(constants, arrays, *run[:2], step, entry)
                return arrays, [x.astype(self.buffer_type.dtype) for x in (loss, *metrics.values())]

            def loop_body(carry: Carry) -> Carry:
                step, arrays, buffer = carry
                entry = jax.tree.map(
                    lambda x: _take(x, jax.lax.rem(step, np.int32(len(x)))), window
                )
                mapped = self._map_runs(step_single_run, 0, self._argument_axes, None, None)
                arrays, scalars = mapped(arrays, arguments, step, entry)
                arrays = self._shard_like(arrays, self.array_types)
                scalars = jnp.stack([self._shard_like(x, self._index_type) for x in scalars], -1)
                index = jax.lax.rem(step, np.int32(len(buffer)))
                buffer = jax.lax.dynamic_update_index_in_dim(
                    buffer, scalars, index, 0, allow_negative_indices=False
                )
                return step + 1, arrays, buffer

            if loop_length is None:
                return jax.lax.while_loop(lambda carry: carry[0] < stop, loop_body, carry)
            if loop_length == 1:
                return loop_body(carry)
            return jax.lax.scan(lambda x, _: (loop_body(x), None), carry, length=loop_length)[0]

        carry = self._index_type, self.array_types, self.buffer_type
        window = jax.tree.map(self.placement.make_abstract_array, window)
        examples = carry, self.argument_types, window, self._index_type
        self._cache[key] = self._compile_function(
            train_runs, traced, examples, carry, math.inf, donate_argnums=1
        )
        return self._cache[key]

    def get_evaluation_pass(
        self, current: Pass, averaged: bool, batches: Batches, totals: Any, call_count: int
    ) -> tuple[PendingExecutable, Any]:
        """Return `((model, totals), arguments, step, batches) -> outputs`, and one output's types.

        `totals` are the types for one run. Outputs are by run and batch.
        """
        algorithm, make_type = self.algorithm, self.placement.make_abstract_array
        model = algorithm.functions.select_model(self.array_types, averaged)
        entry = remove_first_axis(batches.entries)
        traced = algorithm.trace_pass(current.function, averaged, entry, totals)
        if (key := (current.function, get_shape_signature((model, batches)))) in self._cache:
            return self._cache[key], traced.output
        max_width = algorithm.backend.compute_max_width(traced, self._worker_bytes)

        def evaluate_runs(
            constants: Any, runs: Any, arguments: PerRunArguments, step: Int, batches: Batches
        ) -> Any:
            def evaluate_run(run: Any, arguments: PerRunArguments) -> Any:
                def evaluate_batch(batch: Batches) -> Any:
                    return traced(constants, run[0], *arguments[:2], step, *batch, run[1])

                if len(batches.indices) > 1:
                    return jax.lax.map(evaluate_batch, batches)
                outputs = evaluate_batch(jax.tree.map(lambda x: x[0], batches))
                return jax.tree.map(lambda x: jnp.asarray(x)[None], outputs)

            if self.placement.mesh is not None or max_width >= self.config.width:
                outputs = self._map_runs(evaluate_run, 0, self._argument_axes)(runs, arguments)
                return self._shard_like(outputs, jax.tree.map(lambda _: self._index_type, outputs))
            axes = 0, self._argument_axes
            return _map_sequentially(evaluate_run, axes, (runs, arguments), self.config.width)

        hyperparams = select_names(self.argument_types.hyperparams, traced.examples[1])
        totals = jax.tree.map(lambda x: make_type(x, axis=self.config.axis), totals)
        arguments = self.argument_types._replace(hyperparams=hyperparams)
        examples = (model, totals), arguments, *jax.tree.map(make_type, (INDEX, batches))
        self._cache[key] = self._compile_function(
            evaluate_runs, traced, examples, self._index_type, len(batches.indices) * call_count
        )
        return self._cache[key], traced.output


def _map_sequentially(
    function: Callable[..., Any], axes: tuple[Any, ...], arguments: tuple[Any, ...], width: int
) -> Any:
    """Compute `jax.vmap(function, axes)(*arguments)` one run at a time. An axis is 0 or None."""

    def call_single_run(index: jax.Array) -> Any:
        def select_run(axis: int | None, tree: Any) -> Any:
            return tree if axis is None else jax.tree.map(lambda x: _take(x, index), tree)

        return function(*jax.tree.map(select_run, axes, arguments, is_leaf=lambda x: x is None))

    return jax.lax.map(call_single_run, jnp.arange(width))


def _take(x: jax.Array, index: jax.Array) -> jax.Array:
    return jax.lax.dynamic_index_in_dim(x, index, keepdims=False, allow_negative_indices=False)
