"""The algorithm that a task and an optimizer make. `gradient_state` lists its arrays."""

import functools
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import jax
import optax

from gradtransforms.core.evaluation import weights_to_evaluate
from gradtransforms.core.lookups import sparse_value_and_grad
from gradtransforms.core.precision import is_inexact, is_low_precision
from gradtransforms.core.trees import apply_updates
from gradtransforms.data import keys
from gradtransforms.data.sources import Batches
from gradtransforms.data.streams import get_shape_signature
from gradtransforms.tracing.jaxpr_analysis import INDEX, TracedFunction
from gradtransforms.tracing.staging import make_jaxpr
from gradtransforms.training import counters, frozen_leaves, gradient_state
from gradtransforms.training.arguments import UserFunction
from gradtransforms.training.context import AlgorithmContext, parse_data_function
from gradtransforms.training.definitions import (
    BuiltOptimizer,
    GradientAlgorithm,
    Task,
    is_gradient_transformation,
)
from gradtransforms.training.hyperparams import Hyperparams, select_names
from gradtransforms.training.interface import (
    TRAINING_LOSS,
    Arrays,
    BoundAlgorithm,
    Int,
    StepOutput,
    TrainingTraces,
    TreeSpecs,
    shard_boxed_arrays,
    to_named_scalars,
    to_real_scalar,
    upcast_tree,
)
from gradtransforms.training.optimizer_calls import (
    accepts_tracers,
    call_update,
    has_lookahead,
    init_optimizer,
    to_ascent_direction,
)
from gradtransforms.training.tree_spec import ROOT_PATH, TreeSpec


def parse_functions(task: Task) -> dict[str, UserFunction]:
    """Return the task's functions by role."""
    functions = [
        UserFunction("init", task.init, ["key"], ["seed"]),
        UserFunction("loss", task.loss, ["params", "batch"], ["key", "state", "step", "seed"]),
        *parse_data_function(task.data, ["seed"]),
    ]
    if task.evaluate is not None:
        positional = ["params"] + ["batch"] * (task.validation is not None)
        suppliable = "key", "state", "opt_state", "seed"
        functions.append(UserFunction("evaluate", task.evaluate, positional, suppliable))
    return {function.role: function for function in functions}


def parse_optimizer(algorithm: GradientAlgorithm) -> UserFunction:
    return UserFunction("optimizer", algorithm.optimizer, suppliable=["steps"])


class BoundGradientAlgorithm(BoundAlgorithm):
    step_description = "loss, data or optimizer"
    is_non_finite_state_fatal = True

    def __init__(
        self, context: AlgorithmContext, static: Hyperparams, traced_names: Collection[str]
    ) -> None:
        assert isinstance(task := context.definition, GradientAlgorithm)
        self._task, self._factory, functions = task, parse_optimizer(task), parse_functions(task)
        super().__init__(context, static, traced_names, list(functions.values()), self._factory)
        self._init, self._loss = functions["init"], functions["loss"]
        self._evaluate = functions.get("evaluate")
        self._loss_names = self.function_names & self._loss.hyperparam_names
        self._has_state, self._has_key = ("state" in self._loss.names, "key" in self._loss.names)
        self._reads_opt_state = bool(self._evaluate and "opt_state" in self._evaluate.supplied)
        self.loss_takes_step = "step" in self._loss.supplied and "step" not in self._loss_names
        has_evaluation = task.evaluate is not None or context.validation is not None
        self.measures_training_loss = context.measures_training_loss or not has_evaluation
        self._is_scored_by_loss = task.evaluate is None or self.measures_training_loss
        if self._is_scored_by_loss:
            self.objective_names = self._loss_names - self.init_names
        self.promoted_types: Arrays = {}
        """The types of `state` and `opt_state` after a step, if they are wider than before."""

    def build_optimizer(self, hyperparams: Hyperparams) -> Any:
        values = self.static | hyperparams
        tx = self._factory(
            hyperparams=select_names(values, self.optimizer_names), steps=values.get("steps")
        )
        if not is_gradient_transformation(tx):
            raise TypeError(f"optimizer must return an (init, update) pair, but returned {tx!r}.")
        return frozen_leaves.freeze_leaves(tx, self.frozen_leaves)

    def validate_hyperparams(self, hyperparams: Hyperparams) -> None:
        self.build_optimizer(hyperparams)

    def validate_step_count(self, name: str, step_count: int | None) -> None:
        if step_count is None and self._is_scored_by_loss and self.loss_takes_step:
            raise ValueError(
                "loss takes `step`, so runs of different lengths would be ranked by different "
                "objectives. Give the task an `evaluate`, or give tune steps instead of seconds."
            )
        if step_count and isinstance(factory := self._task.optimizer, BuiltOptimizer):
            counters.check_schedule_length(name, factory.optimizer, self.specs, step_count)

    def get_type_agnostic_names(self) -> set[str]:
        names = (self.optimizer_names | {"steps"}) - self.function_names
        return names if accepts_tracers(self._task.optimizer) else set()

    def leaks_tracers(self) -> bool:
        return any("Tracer" in repr(self.specs[name].structure) for name in ("params", "state"))

    def create_model(self, hyperparams: Hyperparams, seed: Int) -> tuple[Arrays, TreeSpecs]:
        hyperparams = self.get_function_hyperparams(hyperparams)
        model = self._init(jax.random.key(seed), hyperparams=hyperparams, seed=seed)
        if self._has_state and not (isinstance(model, tuple) and len(model) == 2):
            raise TypeError("The loss takes `state`, so init must return a pair (params, state).")
        params, state = shard_boxed_arrays(model if self._has_state else (model, None))
        state_spec = TreeSpec.from_tree(state, "model state")
        specs = {
            "params": TreeSpec.from_tree(params, "tree of parameters"),
            "state": state_spec.with_dtypes(self.promoted_types.get("state")),
        }
        if not any(is_inexact(x.dtype) for x in specs["params"].types):
            raise TypeError("init returned no floating-point parameter, so nothing can be trained.")
        return {k: specs[k].flatten_tree(x) for k, x in zip(specs, (params, state))}, specs

    def start_run(self, model: Arrays, hyperparams: Hyperparams) -> tuple[Arrays, TreeSpecs]:
        init = functools.partial(init_optimizer, self.build_optimizer(hyperparams))
        arrays = dict(model)
        opt_state = init(self.specs["params"].unflatten_dynamic(model["params"]))
        master = upcast_tree(model["params"])
        params = self.specs["params"].unflatten_dynamic(master)
        if any(is_low_precision(x.dtype) for x in model["params"]):
            arrays["exact"] = master
            opt_state = gradient_state.upcast_like(opt_state, jax.eval_shape(init, params))
        spec = TreeSpec.from_tree(opt_state, "optimizer state")
        spec = spec.with_dtypes(self.promoted_types.get("opt_state"))
        arrays["opt_state"] = spec.flatten_tree(opt_state)
        if has_lookahead(opt_state) or weights_to_evaluate(opt_state, params) is not params:
            arrays["evaluated"] = master
        if self.context.tracks_average:
            arrays["average"] = master
        for name in arrays.keys() & {"evaluated", "average"} if model["state"] else ():
            arrays[f"{name}_state"] = model["state"]
        return arrays, self.specs | {"opt_state": spec}

    def _call_loss(
        self, params: Any, batch: Any, state: Any, hyperparams: Hyperparams, *indices: Any
    ) -> tuple[jax.Array, tuple[Any, dict[str, jax.Array]]]:
        """Return the loss, the new model state and the auxiliary metrics."""
        seed, step, key_index = indices
        key = keys.make_step_key(seed, keys.STEP, key_index) if self._has_key else None
        supplied = {"key": key, "state": state, "step": step, "seed": seed}
        hyperparams = self.get_function_hyperparams(hyperparams)
        outputs = self._loss(params, batch, hyperparams=hyperparams, **supplied)
        parts = list(outputs) if isinstance(outputs, tuple) else [outputs]
        expected_count = 1 + self._has_state
        has_metrics = len(parts) == expected_count + 1 and isinstance(parts[-1], Mapping)
        metrics = to_named_scalars(parts.pop(), "The loss's") if has_metrics else {}
        if len(parts) != expected_count:
            form = "a pair (loss, state)" if self._has_state else "a scalar"
            raise TypeError(
                f"loss must be {form}, but is a {type(outputs).__name__} with {len(parts)} parts. "
                "Any further outputs go last, as one dict of scalars."
            )
        return to_real_scalar(parts[0], "loss"), (parts[1] if self._has_state else None, metrics)

    def take_step(
        self, arrays: Arrays, hyperparams: Hyperparams, seed: Int, step: Int, entry: Any
    ) -> StepOutput:
        spec, state_spec, opt_spec = (self.specs[k] for k in ("params", "state", "opt_state"))
        batch = self.make_batch(hyperparams, seed, step, entry)

        def compute_loss(params: Any, state_name: str = "state") -> Any:
            state = state_spec.unflatten_tree(arrays[state_name], cast=False)
            params = spec.merge_static_leaves(params)
            return self._call_loss(params, batch, state, hyperparams, seed, step, step)

        def compute_flat_outputs(params: Any) -> Any:
            loss, (state, metrics) = compute_loss(params)
            return loss, (state_spec.promote_arrays(state), metrics)

        if any(spec.is_ref):  # raises if the loss writes to a parameter, as that would be lost
            refs = spec.unflatten_tree(arrays["params"])
            make_jaxpr(lambda: compute_loss(refs)[0])

        if (sparse := self._task.sparse) is None:
            differentiated = jax.value_and_grad(compute_flat_outputs, has_aux=True, allow_int=True)
        else:
            differentiated = sparse_value_and_grad(compute_flat_outputs, sparse, has_aux=True)
        (loss, (state, metrics)), grads = differentiated(spec.unflatten_dynamic(arrays["params"]))
        grads = to_ascent_direction(grads)

        params = spec.unflatten_dynamic(arrays.get("exact", arrays["params"]))
        opt_state = opt_spec.unflatten_tree(arrays["opt_state"], cast=False)
        if is_lookahead := has_lookahead(opt_state):
            params = optax.LookaheadParams(params, spec.unflatten_dynamic(arrays["evaluated"]))
        updates, opt_state = call_update(
            self.build_optimizer(hyperparams),
            grads,
            opt_state,
            params,
            value=loss,
            grad=grads,
            value_fn=lambda params: compute_loss(params)[0],
            obj_fn=lambda params: compute_loss(params)[0],
            grad_fn=lambda params, _=None: to_ascent_direction(differentiated(params)[1]),
        )
        params = apply_updates(params, updates)
        params, scored = (
            params if is_lookahead else (params, weights_to_evaluate(opt_state, params))
        )
        new = {"params": spec.flatten_tree(params), "state": state}
        new["opt_state"] = opt_spec.promote_arrays(opt_state)
        if "exact" in arrays:
            new["exact"] = spec.flatten_tree(params, cast=False)
        scored = upcast_tree(spec.flatten_tree(scored, cast=False))
        new |= gradient_state.update_scored_weights(arrays, scored, step)
        for name in "evaluated", "average":
            if (state_name := f"{name}_state") in arrays:
                _, (state, _) = compute_loss(spec.unflatten_dynamic(arrays[name]), state_name)
                new[state_name] = state_spec.flatten_tree(state)
        return new, (loss, metrics)

    def trace_training(self, hyperparam_types: Hyperparams) -> TrainingTraces:
        for_init = select_names(hyperparam_types, self.init_names)
        create = TracedFunction(self.create_model, for_init, INDEX)
        model, self.specs = create.output
        if self._task.freezes_unused_leaves:
            for_loss = select_names(hyperparam_types, self.function_names)
            self.frozen_leaves = self._find_unused_leaves(model, for_loss)
        start = TracedFunction(self.start_run, model, hyperparam_types)
        types, self.specs = start.output
        step = self.trace_step(types, hyperparam_types, self.source.example)
        next_types = select_names(step.output[0], ["state", "opt_state"])
        if get_shape_signature(next_types) == get_shape_signature(select_names(types, next_types)):
            return TrainingTraces(create, start, step)
        self.promoted_types = next_types  # a step widened a dtype
        return self.trace_training(hyperparam_types)

    def _find_unused_leaves(self, model: Arrays, hyperparam_types: Hyperparams) -> list[str]:
        def compute_gradients(model: Arrays, *arguments: Any) -> list[jax.Array]:
            def compute_loss(params: list[jax.Array]) -> jax.Array:
                return self._compute_loss_outputs(model | {"params": params}, *arguments)[0]

            return jax.grad(compute_loss, allow_int=True)(model["params"])

        is_shared = self.function_names.isdisjoint(self.static)
        cache, spec = self.context.frozen_leaf_cache if is_shared else {}, self.specs["params"]
        if (key := tuple(hyperparam_types)) not in cache:
            arguments = model, hyperparam_types, *[INDEX] * 3, self.source.example
            flat = TracedFunction(compute_gradients, *arguments).flatten_jaxpr()
            cache[key] = [
                frozen_leaves.get_leaf_name(path.removeprefix(ROOT_PATH))
                for path, x, is_zero in zip(
                    spec.paths, spec.types, frozen_leaves.find_zero_outputs(flat)
                )
                if is_zero and is_inexact(x.dtype)
            ]
        return cache[key]

    def trace_update(self, types: Arrays, hyperparam_types: Hyperparams) -> TracedFunction:
        """Trace the optimizer's `init` and `update` alone."""

        def run_optimizer(arrays: Arrays, hyperparams: Hyperparams) -> list[jax.Array]:
            params = self.specs["params"].unflatten_dynamic(arrays.get("exact", arrays["params"]))
            tx = self.build_optimizer(hyperparams)
            opt_state = self.specs["opt_state"].unflatten_tree(arrays["opt_state"])
            results = init_optimizer(tx, params), counters.compute_update(tx, params, opt_state)
            return [x for x in jax.tree.leaves(results) if isinstance(x, jax.Array)]

        return TracedFunction(run_optimizer, types, hyperparam_types)

    def trace_hyperparam_users(
        self, traces: TrainingTraces, hyperparam_types: Hyperparams, names: Collection[str]
    ) -> list[TracedFunction]:
        """The loss is traced without differentiation, which is faster."""
        users = []
        if self.init_names.intersection(names):
            users.append(TracedFunction(self.create_model, hyperparam_types, INDEX))
        if self.optimizer_names.union(["steps"]).intersection(names):
            users.append(self.trace_update(traces.start.output[0], hyperparam_types))
        if self.function_names.intersection(names):
            arguments = traces.create.output[0], hyperparam_types, *[INDEX] * 3, self.source.example
            users.append(TracedFunction(self._compute_loss_outputs, *arguments))
        return users

    def select_model(self, arrays: Arrays, averaged: bool) -> Arrays:
        opt_state = arrays["opt_state"] if self._reads_opt_state else []
        return gradient_state.select_model(arrays, averaged) | {"opt_state": opt_state}

    def select_monitored(self, arrays: Arrays) -> dict[str, Any]:
        return dict(zip(self.specs["params"].paths, arrays["params"]))

    def select_counters(self, arrays: Arrays) -> Arrays:
        return {"opt_state": arrays["opt_state"]}

    def infer_partition_specs(self, types: Arrays, model_specs: Arrays) -> Arrays:
        return gradient_state.infer_partition_specs(types, self.specs, model_specs)

    def get_evaluation_step(self, step: int, step_count: int) -> int:
        return step_count - 1  # a loss that changes with `step` is scored by its final form

    def evaluate_batch(
        self, model: Arrays, hyperparams: Hyperparams, seed: Int, step: Int, index: Int, batch: Any
    ) -> Any:
        params, state = (self.specs[k].unflatten_tree(model[k]) for k in ("params", "state"))
        if self._evaluate is None:
            loss, (_, metrics) = self._call_loss(
                params, batch, state, hyperparams, seed, step, index
            )
            return {"loss": loss} | metrics  # an output named "loss" means the same in training
        supplied = {"state": state, "seed": seed}
        if "key" in self._evaluate.names:
            supplied["key"] = keys.make_step_key(seed, keys.EVALUATION, index)
        if self._reads_opt_state:
            supplied["opt_state"] = self.specs["opt_state"].unflatten_tree(model["opt_state"])
        return self._call_evaluate(self._evaluate, params, batch, hyperparams, **supplied)

    def compute_training_loss(self, *arguments: Any) -> tuple[Any]:
        return ({TRAINING_LOSS: self._compute_loss_outputs(*arguments[:-1])[0]},)

    def sample_training_data(self, step_count: int, step: int) -> Iterable[Batches]:
        # Trials are compared on the same rows, whatever batch size each trains with.
        source = self.source if "batch_size" in self._loss_names else self.context.source
        return source.sample_batches(
            self.context.sample_step_count or step_count, step, self._has_key
        )

    def _compute_loss_outputs(
        self, model: Arrays, hyperparams: Hyperparams, seed: Int, step: Int, index: Int, entry: Any
    ) -> tuple[jax.Array, list[jax.Array], dict[str, jax.Array]]:
        """Return the loss, the model state and the metrics on training batch `index`."""
        params, state = (self.specs[k].unflatten_tree(model[k]) for k in ("params", "state"))
        batch = self.make_batch(hyperparams, seed, index, entry)
        loss, (state, metrics) = self._call_loss(
            params, batch, state, hyperparams, seed, step, index
        )
        return loss, self.specs["state"].flatten_tree(state, cast=False), metrics
