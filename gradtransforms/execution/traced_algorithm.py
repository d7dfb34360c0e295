"""An algorithm's functions, traced, with the shapes and shardings of a run's arrays."""

import functools
from collections.abc import Callable, Collection, Hashable
from typing import Any

import jax

from gradtransforms.data.arrays import get_array_types, remove_first_axis
from gradtransforms.data.streams import get_shape_signature
from gradtransforms.execution.backends import Backend
from gradtransforms.execution.evaluation.measures import Measure, Pass, average_training_losses
from gradtransforms.execution.evaluation.planning import plan_evaluation
from gradtransforms.execution.placement import REPLICATED
from gradtransforms.tracing.jaxpr_analysis import INDEX, ArgumentUsage, TracedFunction
from gradtransforms.tracing.staging import restore_refs
from gradtransforms.training.hyperparams import Hyperparams, select_names
from gradtransforms.training.interface import TRAINING_LOSS, Arrays, BoundAlgorithm


class TracedAlgorithm:
    """The traces that a group of trials shares. Its trials differ only in traced numbers."""

    def __init__(
        self, functions: BoundAlgorithm, first_hyperparams: Hyperparams, backend: Backend
    ) -> None:
        """`first_hyperparams` has one trial's value of each traced name, as a NumPy scalar."""
        self.functions, self.first_hyperparams, self.backend = functions, first_hyperparams, backend
        self.source, self.context = functions.source, functions.context
        # A weak type takes the dtype of the other operand, as a Python number does.
        self.hyperparam_types: Hyperparams = {
            name: jax.ShapeDtypeStruct((), x.dtype, weak_type=True)
            for name, x in first_hyperparams.items()
        }
        self._training = functions.trace_training(self.hyperparam_types)
        self.create, self.start, self.step = self._training
        self.types: Arrays = self.start.output[0]
        self.step_metric_names = list(self.step.output[1][1])
        self._cache: dict[Hashable, TracedFunction] = {
            get_shape_signature(self.source.example): self.step
        }
        self.traces = list(self._training)
        validation = self.context.validation
        self.has_evaluation = self.context.definition.evaluate is not None or validation is not None
        if self.has_evaluation:
            entry = None if validation is None else validation.first_entry
            self.first_evaluation = self.trace_evaluation(get_array_types(entry))
            self.traces.append(self.first_evaluation)
        if functions.measures_training_loss:
            entry = remove_first_axis(next(iter(functions.sample_training_data(1, 0))).entries)
            self.traces.append(self.trace_pass(functions.compute_training_loss, False, entry))
        self.is_step_pure = False
        """Set once a second trace has given the same computation."""

    def trace_step(self, entry: Any) -> TracedFunction:
        if (key := get_shape_signature(entry)) not in self._cache:
            self._cache[key] = self.functions.trace_step(self.types, self.hyperparam_types, entry)
        return self._cache[key]

    def trace_evaluation(self, entry: Any) -> TracedFunction:
        return self.trace_pass(self.functions.evaluate_entry, False, entry)

    def trace_pass(
        self, function: Callable[..., Any], averaged: bool, entry: Any, totals: Any = ({},)
    ) -> TracedFunction:
        """Trace a `Pass.function`, for an entry and totals of these types."""
        model = self.functions.select_model(self.types, averaged)
        if (key := (function, get_shape_signature((model, entry)))) not in self._cache:
            # Without the names that it cannot read, groups share the function's executable.
            types = select_names(self.hyperparam_types, self.functions.function_names)
            self._cache[key] = self.functions.trace_function(
                function, model, types, *[INDEX] * 3, entry, totals
            )
        return self._cache[key]

    @functools.cached_property
    def measures(self) -> list[Measure]:
        measures = [plan_evaluation(self)] if self.has_evaluation else []
        if (functions := self.functions).measures_training_loss:
            parts = functions.compute_training_loss, functions.sample_training_data
            measures.append(Measure([Pass(*parts, average_training_losses)], [TRAINING_LOSS]))
        return measures

    @property
    def metric_names(self) -> list[str]:
        return [name for measure in self.measures for name in measure.metric_names]

    def trace_hyperparam_users(
        self, names: Collection[str], static: Hyperparams
    ) -> list[TracedFunction]:
        """Trace the functions that get any of `names`, with the values in `static` built in."""
        functions = self.functions.make_static(static)
        types = select_names(self.hyperparam_types, self.hyperparam_types.keys() - static)
        users = functions.trace_hyperparam_users(self._training, types, names)
        if self.has_evaluation and functions.function_names.intersection(names):
            evaluation = self.first_evaluation
            if static:
                model, _, *rest = evaluation.examples
                evaluation = functions.trace_function(functions.evaluate_entry, model, types, *rest)
            users.append(evaluation)
        return users

    def compute_fingerprints(self) -> dict[str, list[int]]:
        """Return checksums of the traces, by the user's functions in them."""
        parts = {
            "init": [self.create],
            self.functions.step_description: [self.start, self.step],
            "evaluate": [self.first_evaluation] if self.has_evaluation else [],
        }
        return {name: [x.compute_fingerprint() for x in traces] for name, traces in parts.items()}

    @functools.cached_property
    def _hyperparam_usage(self) -> list[dict[str, ArgumentUsage]]:
        return [x.get_argument_usage()[0 if x is self.create else 1] for x in self.traces]

    def get_usage(self, name: str) -> list[ArgumentUsage]:
        return [usage[name] for usage in self._hyperparam_usage if name in usage]

    def assert_pure(self) -> None:
        """Raise if a function draws from NumPy or an iterator, since a trace would freeze that."""
        functions = self.functions
        checks: list[tuple[str, TracedFunction, Any]] = [
            ("init", self.create, functions.create_model)
        ]
        if not self.is_step_pure:
            checks.append((functions.step_description, self.step, functions.take_step))
        if self.context.definition.evaluate is not None:
            checks.append(("evaluate", self.first_evaluation, functions.evaluate_entry))
            if not any(
                x.is_read for x in jax.tree.leaves(self.first_evaluation.get_argument_usage())
            ):
                raise ValueError(
                    "evaluate gives the same for every model, as it would by looping over a "
                    "generator that is used up. Pass its batches as validation=..."
                )
        for role, traced, function in checks:
            message = (
                f"{role} is not pure: tracing it twice with the same arguments gave different "
                "jaxprs. Draw random numbers with jax.random from the argument `key`, and pass an "
                "iterator or a generator itself, as data=... or validation=..."
            )
            try:
                is_pure = traced.matches_trace(functions.trace_function(function, *traced.examples))
            except Exception as error:  # the first trace succeeded
                raise ValueError(message) from error
            if not is_pure:
                raise ValueError(message)

    @functools.cached_property
    def partition_specs(self) -> Arrays:
        placement = self.backend.placements[0]
        if placement.mesh is None:
            return jax.tree.map(lambda _: REPLICATED, self.types)
        if placement.is_explicit:
            return jax.tree.map(lambda x: x.sharding.spec if x.sharding else REPLICATED, self.types)
        # On an automatic mesh, only the compiler knows how `init` shards its result.
        constants = list(map(placement.put_constant, self.create.constants))
        create = jax.jit(restore_refs(lambda *x: self.create(*x)[0], self.create.constants))
        shardings = create.lower(constants, *self.create.examples).compile().output_shardings
        model_specs = jax.tree.map(lambda x: getattr(x, "spec", REPLICATED), shardings)
        return self.functions.infer_partition_specs(self.types, model_specs)

    @functools.cached_property
    def run_bytes(self) -> int:
        return self.backend.placements[0].count_device_bytes(self.types, self.partition_specs)
