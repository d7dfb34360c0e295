"""Chooses the implementation of `BoundAlgorithm` for a definition."""

from collections.abc import Collection
from typing import Any

from gradtransforms.training import custom, gradient, gradient_state
from gradtransforms.training.context import AlgorithmContext
from gradtransforms.training.definitions import Algorithm, Definition
from gradtransforms.training.hyperparams import Hyperparams
from gradtransforms.training.interface import Arrays, BoundAlgorithm, TreeSpecs


def bind_algorithm(
    context: AlgorithmContext, static: Hyperparams, traced_names: Collection[str] = ()
) -> BoundAlgorithm:
    if isinstance(context.definition, Algorithm):
        return custom.BoundCustomAlgorithm(context, static, traced_names)
    return gradient.BoundGradientAlgorithm(context, static, traced_names)


def takes_step_count(definition: Definition) -> bool:
    """Whether a function names `steps`, which is then passed as a hyperparameter."""
    if isinstance(definition, Algorithm):
        return any("steps" in x.supplied for x in custom.parse_functions(definition).values())
    return "steps" in gradient.parse_optimizer(definition).supplied


def unflatten_run(arrays: Arrays, specs: TreeSpecs, averaged: bool) -> dict[str, Any]:
    """Return the fields of a `Run` that hold trees."""
    if (name := custom.TRAIN_STATE) in specs:
        return {name: specs[name].unflatten_tree(arrays[name])}
    return gradient_state.unflatten_run(arrays, specs, averaged)
