"""Evaluates an untrained model, to verify what `evaluate` and `aggregate` compute."""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from gradtransforms.data.arrays import get_array_types
from gradtransforms.data.sources import Batches
from gradtransforms.data.streams import get_shape_signature
from gradtransforms.execution.compilation_cache import compile_immediately
from gradtransforms.execution.evaluation import measures
from gradtransforms.execution.evaluation.label_noise import make_noise
from gradtransforms.tracing.jaxpr_analysis import INDEX, TracedFunction
from gradtransforms.training.hyperparams import Hyperparams
from gradtransforms.training.interface import Arrays

if TYPE_CHECKING:
    from gradtransforms.execution.traced_algorithm import TracedAlgorithm


def _create_model(
    algorithm: "TracedAlgorithm", hyperparams: Hyperparams, seed: jax.Array
) -> Arrays:
    """Return an untrained model without zero weights, which could hide what `evaluate` does."""

    def replace_zeros(x: jax.Array) -> jax.Array:
        return jnp.where(x == 0, make_noise(x), x) if jnp.issubdtype(x.dtype, jnp.floating) else x

    for_init = {name: hyperparams[name] for name in algorithm.create.examples[0]}
    arrays = algorithm.create(algorithm.create.constants, for_init, seed)[0]
    arrays = algorithm.start(algorithm.start.constants, arrays, hyperparams)[0]
    model = algorithm.functions.select_model(arrays, averaged=False)
    return model | {"params": list(map(replace_zeros, model["params"]))}


def compile_on_untrained_model(
    algorithm: "TracedAlgorithm", function: Callable[[Callable[[Any], Any], Any], Any], entries: Any
) -> Callable[[Any], Any]:
    """Compile `function(evaluate_batch, entries)`, in which the model is untrained."""

    def run_untrained(hyperparams: Hyperparams, seed: jax.Array, entries: Any) -> Any:
        model = _create_model(algorithm, hyperparams, seed)
        evaluate = algorithm.functions.evaluate_batch
        return function(functools.partial(evaluate, model, hyperparams, seed, seed, seed), entries)

    types = get_array_types(entries)
    with jax.default_matmul_precision("highest"):  # rounding must not look like a difference
        traced = TracedFunction(run_untrained, algorithm.hyperparam_types, INDEX, types)
    program = compile_immediately(traced, algorithm.backend)
    return lambda entries: jax.device_get(
        program(algorithm.first_hyperparams, np.int32(0), entries)
    )


def list_aggregated_metrics(
    algorithm: "TracedAlgorithm",
    stacks: Sequence[Batches],
    combine: Callable[..., measures.Columns],
) -> list[str]:
    """Call `aggregate` for an untrained model, since only a call shows what it returns."""

    def evaluate_stack(evaluate: Callable[[Any], Any], batches: Batches) -> Any:
        return jax.lax.map(
            lambda x: evaluate(algorithm.functions.make_validation_batch(x.entries)), batches
        )

    programs, outputs = {}, []
    for batches in stacks:
        if (key := get_shape_signature(batches)) not in programs:
            programs[key] = compile_on_untrained_model(algorithm, evaluate_stack, batches)
        outputs.append((batches.indices, jax.tree.map(lambda x: x[None], programs[key](batches))))
    if not (names := sorted(combine(outputs, np.ones(1, bool)))):
        raise ValueError(
            "aggregate gave no metric for the untrained model. Check that it returns one, and that "
            "the outputs of evaluate are finite."
        )
    return names
