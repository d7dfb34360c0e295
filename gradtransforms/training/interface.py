"""The interface through which `execution` runs any algorithm."""

import abc
import copy
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from gradtransforms.core.precision import get_compute_dtype, is_low_precision
from gradtransforms.data.sources import Batches, DataSource, apply_sharding_constraint
from gradtransforms.tracing.jaxpr_analysis import INDEX, TracedFunction
from gradtransforms.training.arguments import UserFunction, route_hyperparams
from gradtransforms.training.context import AlgorithmContext
from gradtransforms.training.hyperparams import Hyperparams, select_names
from gradtransforms.training.tree_spec import TreeSpec

TRAINING_LOSS = "training loss"
UNNAMED = "evaluation"

type Arrays = dict[str, list[Any]]
"""A run's state: lists of arrays, under names that only its algorithm interprets."""
type Int = jax.Array | np.integer | int
type TreeSpecs = dict[str, TreeSpec]
type StepOutput = tuple[Arrays, tuple[jax.Array, dict[str, jax.Array]]]


class TrainingTraces(NamedTuple):
    create: TracedFunction
    start: TracedFunction
    step: TracedFunction


class BoundAlgorithm(abc.ABC):
    """One run as pure functions. Static hyperparameters are bound, and traced ones are arguments.

    An *entry* is what the host sends for one batch, such as its row indices.
    """

    step_description: ClassVar[str]
    """The user's functions within a step, for error messages."""
    is_non_finite_state_fatal: ClassVar[bool]
    """Whether a run cannot recover from it. If it can, only a scored state must be finite."""
    specs: TreeSpecs
    """Set by `trace_training`."""

    def __init__(
        self,
        context: AlgorithmContext,
        static: Hyperparams,
        traced_names: Collection[str],
        functions: Sequence[UserFunction],
        optimizer: UserFunction | None = None,
    ) -> None:
        """`functions` are the user's, `init` first."""
        self.context, self.static = context, static
        columns = [name for name in [*static, *traced_names] if name != "steps"]
        self.function_names, self.optimizer_names = route_hyperparams(
            columns, functions, context.source.hyperparam_names, optimizer
        )
        self.init_names = self.function_names & functions[0].hyperparam_names
        self.objective_names: set[str] = set()
        """The hyperparameters that the scored loss takes, and `init` does not."""
        self.frozen_leaves: list[str] = []
        self.measures_training_loss = False

    @abc.abstractmethod
    def trace_training(self, hyperparam_types: Hyperparams) -> TrainingTraces:
        """Trace `create_model`, `start_run` and `take_step`."""

    @abc.abstractmethod
    def create_model(self, hyperparams: Hyperparams, seed: Int) -> tuple[Arrays, TreeSpecs]:
        """Call `init`. Runs with the same seed and `init_names` share the result."""

    def start_run(self, model: Arrays, hyperparams: Hyperparams) -> tuple[Arrays, TreeSpecs]:
        return model, self.specs

    @abc.abstractmethod
    def take_step(
        self, arrays: Arrays, hyperparams: Hyperparams, seed: Int, step: Int, entry: Any
    ) -> StepOutput:
        """Return the next state, the step's loss, and its named metrics."""

    def trace_function(self, function: Callable[..., Any], *examples: Any) -> TracedFunction:
        return TracedFunction(function, *examples)

    def trace_step(
        self, types: Arrays, hyperparam_types: Hyperparams, entry: Any
    ) -> TracedFunction:
        return self.trace_function(self.take_step, types, hyperparam_types, INDEX, INDEX, entry)

    @abc.abstractmethod
    def select_model(self, arrays: Arrays, averaged: bool) -> Arrays:
        """Return what is evaluated. Its "params" are the first argument of `evaluate`."""

    @abc.abstractmethod
    def evaluate_batch(
        self, model: Arrays, hyperparams: Hyperparams, seed: Int, step: Int, index: Int, batch: Any
    ) -> Any:
        """Return the metrics of one batch, or the outputs that `aggregate` gets."""

    @abc.abstractmethod
    def select_monitored(self, arrays: Arrays) -> dict[str, Any]:
        """Return the arrays that are checked for divergence, by path."""

    @abc.abstractmethod
    def trace_hyperparam_users(
        self, traces: TrainingTraces, hyperparam_types: Hyperparams, names: Collection[str]
    ) -> list[TracedFunction]:
        """Trace the user's training functions that get any of `names`."""

    def get_evaluation_step(self, step: int, step_count: int) -> int:
        """Return the `step` that an evaluation gets after `step` of `step_count` steps."""
        return step

    def get_type_agnostic_names(self) -> set[str]:
        """Return the hyperparameters whose tracers are known to act as their values do."""
        return set()

    def leaks_tracers(self) -> bool:
        """Whether `specs` holds a tracer of `create_model`, which no other trace can use."""
        return False

    def validate_hyperparams(self, hyperparams: Hyperparams) -> None:  # noqa: B027
        """Raise if these Python values are invalid, as a tracer cannot be shown to be."""

    def validate_step_count(self, name: str, step_count: int | None) -> None:  # noqa: B027
        """Raise if runs of this length, or of varying lengths if it is None, would mislead."""

    def select_counters(self, arrays: Arrays) -> Arrays:
        """Return the lists whose integer scalars count steps."""
        return {}

    def infer_partition_specs(self, types: Arrays, model_specs: Arrays) -> Arrays:
        """Return how a run's arrays are sharded, given how `create_model` shards its own."""
        return model_specs

    def compute_training_loss(self, *arguments: Any) -> tuple[Any]:
        """A `Pass.function`. Only an algorithm with `measures_training_loss` has one."""
        raise NotImplementedError

    def sample_training_data(self, step_count: int, step: int) -> Iterable[Batches]:
        return ()

    def make_static(self, values: Hyperparams) -> Self:
        """Return a copy in which these traced hyperparameters are static."""
        other = copy.copy(self)
        other.static = self.static | values
        return other

    def get_function_hyperparams(self, hyperparams: Hyperparams) -> Hyperparams:
        return select_names(self.static | hyperparams, self.function_names)

    @property
    def source(self) -> DataSource:
        return self.context.source.with_hyperparams(self.get_function_hyperparams({}))

    def make_batch(self, hyperparams: Hyperparams, seed: Int, step: Int, entry: Any) -> Any:
        return self.source.make_batch(entry, seed, step, self.get_function_hyperparams(hyperparams))

    def make_validation_batch(self, entry: Any) -> Any:
        validation = self.context.validation
        return None if validation is None else validation.make_batch(entry)

    def evaluate_entry(self, *arguments: Any) -> tuple[Any]:
        """`evaluate_batch` as a `Pass.function`."""
        *leading, entry, _ = arguments
        return (self.evaluate_batch(*leading, self.make_validation_batch(entry)),)  # type: ignore[call-arg]

    def _call_evaluate(
        self,
        evaluate: UserFunction,
        model: Any,
        batch: Any,
        hyperparams: Hyperparams,
        **supplied: Any,
    ) -> Any:
        batches = [] if self.context.validation is None else [batch]
        hyperparams = self.get_function_hyperparams(hyperparams)
        outputs = evaluate(model, *batches, hyperparams=hyperparams, **supplied)
        if self.context.definition.aggregate is not None:
            return upcast_tree(jax.tree.map(jnp.asarray, outputs))
        if not isinstance(outputs, Mapping):
            return {UNNAMED: to_real_scalar(outputs, "evaluate")}
        return to_named_scalars(outputs, "evaluate's")


def upcast_tree(tree: Any) -> Any:
    return jax.tree.map(lambda x: x.astype(jnp.float32) if is_low_precision(x.dtype) else x, tree)


def to_named_scalars(values: Mapping[Any, Any], owner: str) -> dict[str, jax.Array]:
    return {str(name): to_real_scalar(x, f"{owner} `{name}`") for name, x in values.items()}


def to_real_scalar(value: Any, role: str) -> jax.Array:
    if not isinstance(value, jax.Array | np.ndarray | np.generic | int | float):
        raise TypeError(f"{role} must be a scalar, but is a {type(value).__name__}.")
    value = jnp.asarray(value)
    if value.shape or jnp.iscomplexobj(value):
        hint = " To return arrays, give the task `aggregate`." * role.startswith("evaluate")
        raise ValueError(
            f"{role} must be a real scalar, but is {value.dtype} with shape {value.shape}.{hint}"
        )
    return value.astype(get_compute_dtype(value.dtype))


def shard_boxed_arrays(tree: Any) -> Any:
    """On a mesh, shard each array that Flax boxed with the names of its axes."""
    axes = set(jax.sharding.get_abstract_mesh().axis_names)

    def is_box(node: Any) -> bool:
        return hasattr(type(node), "get_partition_spec")

    def shard_node(node: Any) -> Any:
        spec: PartitionSpec | None = node.get_partition_spec() if is_box(node) else None
        if spec is None or not axes >= set(jax.tree.leaves(tuple(spec))):
            return node
        return jax.tree.map(lambda x: apply_sharding_constraint(x, spec), node)

    return jax.tree.map(shard_node, tree, is_leaf=is_box) if axes else tree
