"""A user's `Algorithm`, whose state is opaque."""

import functools
import itertools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from gradtransforms.data import keys
from gradtransforms.tracing.jaxpr_analysis import INDEX, TracedFunction
from gradtransforms.training.arguments import UserFunction
from gradtransforms.training.context import AlgorithmContext, parse_data_function
from gradtransforms.training.definitions import Algorithm
from gradtransforms.training.hyperparams import Hyperparams, select_names
from gradtransforms.training.interface import (
    Arrays,
    BoundAlgorithm,
    Int,
    StepOutput,
    TrainingTraces,
    TreeSpecs,
    shard_boxed_arrays,
    to_named_scalars,
)
from gradtransforms.training.tree_spec import TreeSpec

TRAIN_STATE = "train_state"
_SUPPLIABLE = "key", "step", "seed", "steps"


def parse_functions(algorithm: Algorithm) -> dict[str, UserFunction]:
    """Return the algorithm's functions by role."""
    functions = [
        UserFunction("init", algorithm.init, ["key"], _SUPPLIABLE),
        UserFunction("step", algorithm.step, [TRAIN_STATE, "batch"], _SUPPLIABLE),
        *parse_data_function(algorithm.data, ["seed", "steps"]),
    ]
    if (name := functions[1].positional[-1]) in _SUPPLIABLE:
        raise TypeError(
            f"step's second argument is the batch, which is None without data, but is called "
            f"`{name}`. Write step(train_state, batch, {name})."
        )
    if algorithm.evaluate is not None:
        positional = [TRAIN_STATE] + ["batch"] * (algorithm.validation is not None)
        functions.append(UserFunction("evaluate", algorithm.evaluate, positional, _SUPPLIABLE))
    elif algorithm.validation is not None:
        raise TypeError("An Algorithm with validation needs evaluate(train_state, batch).")
    return {function.role: function for function in functions}


def create_train_state(init: UserFunction, hyperparams: Hyperparams, seed: Int) -> Any:
    return shard_boxed_arrays(
        init(jax.random.key(seed), hyperparams=hyperparams, seed=seed, step=0)
    )


class BoundCustomAlgorithm(BoundAlgorithm):
    step_description = "step or data"
    is_non_finite_state_fatal = False

    def __init__(
        self, context: AlgorithmContext, static: Hyperparams, traced_names: Collection[str]
    ) -> None:
        assert isinstance(context.definition, Algorithm)
        self._functions = parse_functions(context.definition)
        super().__init__(context, static, traced_names, list(self._functions.values()))
        for role, function in self._functions.items():
            if "steps" in function.supplied:
                self.function_names.add("steps")
                self.init_names |= {"steps"} if role == "init" else set()

    def create_model(self, hyperparams: Hyperparams, seed: Int) -> tuple[Arrays, TreeSpecs]:
        hyperparams = self.get_function_hyperparams(hyperparams)
        train_state = create_train_state(self._functions["init"], hyperparams, seed)
        spec = TreeSpec.from_tree(train_state, TRAIN_STATE)
        return {TRAIN_STATE: spec.flatten_tree(train_state)}, {TRAIN_STATE: spec}

    def _get_spec(self, hyperparams: Hyperparams, seed: Int) -> TreeSpec:
        # Static data may close over a tracer of `init`, as the `tx` of a Flax TrainState does.
        if self.specs[TRAIN_STATE].has_static_data:
            return self.create_model(hyperparams, seed)[1][TRAIN_STATE]
        return self.specs[TRAIN_STATE]

    def take_step(
        self, arrays: Arrays, hyperparams: Hyperparams, seed: Int, step: Int, entry: Any
    ) -> StepOutput:
        spec, function = self._get_spec(hyperparams, seed), self._functions["step"]
        outputs = function(
            spec.unflatten_tree(arrays[TRAIN_STATE]),
            self.make_batch(hyperparams, seed, step, entry),
            hyperparams=self.get_function_hyperparams(hyperparams),
            key=keys.make_step_key(seed, keys.STEP, step),
            step=step,
            seed=seed,
        )
        if not (type(outputs) is tuple and len(outputs) == 2 and isinstance(outputs[1], Mapping)):
            raise TypeError(
                "step must return a pair (train_state, metrics), with metrics a dict of scalars, "
                f"but returned {jax.tree.structure(outputs)!s:.200}."
            )
        metrics = to_named_scalars(outputs[1], "The step metric")
        arrays = {TRAIN_STATE: spec.flatten_tree(outputs[0], strict=True)}
        return arrays, (metrics.get("loss", jnp.float32(jnp.nan)), metrics)

    def trace_function(self, function: Callable[..., Any], *examples: Any) -> TracedFunction:
        return TracedFunction(function, *examples, drops_dead_code=True)  # such as a repeated init

    def trace_training(self, hyperparam_types: Hyperparams) -> TrainingTraces:
        for_init = select_names(hyperparam_types, self.init_names)
        create = self.trace_function(self.create_model, for_init, INDEX)
        types, self.specs = create.output
        self._step = step = self.trace_step(types, hyperparam_types, self.source.example)
        return TrainingTraces(create, TracedFunction(self.start_run, types, hyperparam_types), step)

    def trace_hyperparam_users(
        self, traces: TrainingTraces, hyperparam_types: Hyperparams, names: Collection[str]
    ) -> list[TracedFunction]:
        create, _, step = traces
        if hyperparam_types.keys() != step.examples[1].keys():
            step = self.trace_step(step.examples[0], hyperparam_types, self.source.example)
            if self.init_names.intersection(names):
                create = self.trace_function(self.create_model, hyperparam_types, INDEX)
        return [create, step]

    def select_model(self, arrays: Arrays, averaged: bool) -> Arrays:
        return {"params": arrays[TRAIN_STATE]}

    @functools.cached_property
    def _is_monitored(self) -> list[bool]:
        """Whether each leaf affects a step metric, at any later step. Other leaves may be logs."""
        leaf_count = len(self.specs[TRAIN_STATE].paths)
        metric_mask = [True] * (1 + len(self._step.output[1][1]))
        used = [False] * leaf_count
        while (inputs := self._step.find_used_inputs(used + metric_mask)[:leaf_count]) != used:
            used = inputs
        return used if any(used) else self._step.find_used_inputs(True)[:leaf_count]

    def select_monitored(self, arrays: Arrays) -> dict[str, Any]:
        leaves = zip(self.specs[TRAIN_STATE].paths, arrays[TRAIN_STATE])
        return dict(itertools.compress(leaves, self._is_monitored))

    def evaluate_batch(
        self, model: Arrays, hyperparams: Hyperparams, seed: Int, step: Int, index: Int, batch: Any
    ) -> Any:
        evaluate = self._functions["evaluate"]
        supplied = {"seed": seed, "step": step}
        if "key" in evaluate.names:
            supplied["key"] = keys.make_step_key(seed, keys.EVALUATION, index)
        train_state = self._get_spec(hyperparams, seed).unflatten_tree(model["params"])
        return self._call_evaluate(evaluate, train_state, batch, hyperparams, **supplied)


def rebuild_specs(
    algorithm: Algorithm, specs: TreeSpecs, hyperparams: Hyperparams, seed: int
) -> TreeSpecs:
    """Return specs whose static data, such as a TrainState's `tx`, has one run's values."""
    if not specs[TRAIN_STATE].has_static_data:
        return specs
    train_state = create_train_state(parse_functions(algorithm)["init"], hyperparams, seed)
    return {TRAIN_STATE: TreeSpec.from_tree(train_state, TRAIN_STATE)}
