"""Chooses the optimizers that `tune` has time for, and starts to compile them."""

import time

from gradtransforms.core import trees
from gradtransforms.layout.inference import infer_layouts
from gradtransforms.search.scheduled import RATE
from gradtransforms.search.space import SearchSpace
from gradtransforms.study.study import Study
from gradtransforms.tracing.jaxpr_analysis import INDEX, TracedFunction
from gradtransforms.training.binding import bind_algorithm
from gradtransforms.training.optimizer_calls import accepts_tracers
from gradtransforms.training.tree_spec import TreeSpec

_BUDGET_PER_TRACING = 12
"""Each further default optimizer pays only in a budget this many times the first one's tracing."""
_PRODUCTS_PER_STEP = 10
"""About how often Muon or SOAP multiplies each weight matrix by a square one."""
_MIN_MATRIX_STEPS = 400


def start_compiling(
    study: Study, space: SearchSpace, seconds: float | None, steps: int | None
) -> tuple[list[str], dict[str, str]]:
    """Return the optimizers that will compete, and why any of the default ones will not."""
    names: list[str] = []
    skipped, tracing_seconds, order = {}, 0.0, list(space.axes)
    if space.is_default and seconds is not None:
        order = _order_default_optimizers(study, space, seconds)
    for name in order:
        is_too_slow = (
            seconds is not None and seconds < _BUDGET_PER_TRACING * len(names) * tracing_seconds
        )
        if space.is_default and names and study.decisions.broadcast_decision(is_too_slow):
            skipped[name] = "there is too little time to compile it"
            continue
        start_time = time.monotonic()
        try:
            trials = space.make_trials([space.make_prior(name, steps or 1)])
            if name in space.optimizers and not accepts_tracers(space.optimizers[name]):
                _set_update_period(study, space, name, steps)
            study.start_compiling(trials, steps or 1)
        except (MemoryError, TypeError, ValueError) as error:
            if not space.is_default or name == "adamw":  # it takes any model
                raise
            skipped[name] = str(error)
        else:
            space.mark_static(name, study.planner.groupers[name].static_names)
            names.append(name)
            tracing_seconds = tracing_seconds or time.monotonic() - start_time
    return names, skipped


def _trace_params(study: Study, space: SearchSpace, name: str) -> TreeSpec:
    hyperparams = space.get_hyperparams(space.make_prior(name, 1))
    functions = bind_algorithm(study.planner.groupers[name].context, hyperparams)
    return TracedFunction(functions.create_model, {}, INDEX).output[1]["params"]


def _set_update_period(study: Study, space: SearchSpace, name: str, steps: int | None) -> None:
    """An optimizer's trials share one period, so no setting may change it."""
    optimizer, spec = space.optimizers[name], _trace_params(study, space, name)
    prior = space.get_hyperparams(space.make_prior(name, steps or 1))
    period = optimizer.measure_update_period(spec, prior, steps)
    for key, value in space.list_extreme_values(name):
        is_known = key in optimizer.built_in or key.endswith(RATE)
        if (
            not is_known
            and optimizer.measure_update_period(spec, prior | {key: value}, steps) != period
        ):
            raise ValueError(
                f"`{key}` changes the steps between the updates of {name}, and so its schedule. "
                "Give each value its own optimizer: optimizers={name: functools.partial(function, "
                f"{key}=value), ...}}."
            )
    optimizer.steps_per_update, optimizer.fixed_length = period


def _order_default_optimizers(study: Study, space: SearchSpace, seconds: float) -> list[str]:
    """Put first the one most likely to win, since there may be time for no other.

    That is Muon on tokens and SOAP on other inputs, unless their own products allow too few steps.
    """
    spec = _trace_params(study, space, "adamw")
    params = spec.fill_leaves(spec.types, with_static=False)
    layouts, multiplication_count = infer_layouts(params), 0
    for leaf, layout in zip(trees.flatten_tree(params)[0], layouts):
        if layout.is_matrix and layout.axes is not None:
            count, rows, columns = layout.axes.stack_shape(leaf.shape)
            multiplication_count += count * rows * columns * min(rows, columns)
    cost = study.backend.cost_model.per_multiplication * _PRODUCTS_PER_STEP * multiplication_count
    first, last = (
        ("muon", "soap") if any(x.kind == "embedding" for x in layouts) else ("soap", "muon")
    )
    if multiplication_count and _MIN_MATRIX_STEPS * cost < seconds:
        return [first, "adamw", last]
    return ["adamw", first, last]
