"""Adds `tune`'s selection score to an evaluation, if its ranking metric is a classifier's loss."""

import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from gradtransforms.data.arrays import get_array_types
from gradtransforms.data.sources import Batches
from gradtransforms.data.streams import get_shape_signature
from gradtransforms.execution.compilation_cache import PendingExecutable, compile_immediately
from gradtransforms.execution.evaluation.aggregate_probe import AggregateProbe
from gradtransforms.execution.evaluation.label_noise import (
    ColumnMasks,
    LogitFunction,
    Perturbation,
    SaturationProbe,
    is_saturating,
    make_noise,
)
from gradtransforms.execution.evaluation.measures import Measure, Pass, take_single_batch
from gradtransforms.tracing.jaxpr_analysis import INDEX, TracedFunction
from gradtransforms.training.hyperparams import Hyperparams

if TYPE_CHECKING:
    from gradtransforms.execution.traced_algorithm import TracedAlgorithm

type Compile = Callable[[Callable[..., Any]], Callable[..., Any]]
"""Turns `probe(context, *inputs)` into a compiled function of `inputs`, with results on the host.

`context` is the arguments of a `Pass.function` before the entry.
"""

_CALLBACK_ERRORS = (jax.errors.JaxRuntimeError, ValueError)
"""What a compiled function raises if one of its callbacks does."""


class _NoGradientError(Exception):
    """A callback or a `while` lies between the logits and an output."""


def add_selection_score(algorithm: "TracedAlgorithm", measure: Measure, metric: str) -> Measure:
    has_aggregate = algorithm.context.definition.aggregate is not None
    add_score = _add_aggregated_score if has_aggregate else _add_compiled_score
    compile_probe = functools.partial(_compile_probe, algorithm)
    return add_score(compile_probe, algorithm.functions.evaluate_entry, measure, metric)


def _compile_probe(algorithm: "TracedAlgorithm", probe: Callable[..., Any]) -> Callable[..., Any]:
    model_types, hyperparams, *_ = algorithm.first_evaluation.examples
    values = {name: algorithm.first_hyperparams[name] for name in hyperparams}
    programs: dict[Any, PendingExecutable] = {}

    def run_probe(hyperparams: Hyperparams, seed: jax.Array, inputs: Any) -> Any:
        # A probe replaces the logits, so any weights will do.
        return probe(
            (jax.tree.map(make_noise, model_types), hyperparams, seed, seed, seed), *inputs
        )

    def call_program(*inputs: Any) -> Any:
        if (key := get_shape_signature(inputs)) not in programs:
            traced = TracedFunction(run_probe, hyperparams, INDEX, get_array_types(inputs))
            if not jax.tree.leaves(traced.output):
                return traced.output
            programs[key] = compile_immediately(traced, algorithm.backend)
        return jax.device_get(programs[key](values, np.int32(0), inputs))

    return call_program


def _add_compiled_score(
    compile_probe: Compile, evaluate: Callable[..., Any], measure: Measure, metric: str
) -> Measure:
    def compute_metric(*arguments: Any) -> Any:
        return evaluate(*arguments)[0][metric]

    def probe_metric(masks: ColumnMasks | None) -> Any:
        return _probe_outputs(compile_probe, compute_metric, measure, masks, masks is None)

    try:
        probe = probe_metric(None)
    except _NoGradientError:
        return _add_gradient_free_score(compile_probe, compute_metric, measure, metric)
    if probe is None:
        return measure
    masks = None
    if not is_saturating(probe.values, is_strict=False):  # it may have a regression head too
        for masks, is_unbounded in probe.list_candidate_masks():
            probe = probe_metric(masks)
            if is_saturating(probe.values, is_strict=True, is_unbounded=is_unbounded):
                break
        else:
            if probe.is_truncated:  # in a loop over classes, the label may come later
                return _add_gradient_free_score(compile_probe, compute_metric, measure, metric)
            return measure
    label_count = _estimate_label_count(measure, probe)
    return _add_noisy_outputs(
        measure, metric, masks, lambda logits, _: logits.compute_noisy_outputs(label_count)
    )


def _add_gradient_free_score(
    compile_probe: Compile, compute_metric: Callable[..., Any], measure: Measure, metric: str
) -> Measure:
    """Probe the metric by its values on the first batch, as a callback requires."""
    stack = jax.tree.map(lambda x: x[:1], next(iter(measure.passes[0].get_batches(0, 0))))

    @compile_probe
    def detect_solver(context: Any, entry: Any) -> Any:
        # A result without leaves is not compiled.
        return () if LogitFunction(compute_metric, (*context, entry, ({},))).has_solver() else None

    if detect_solver(jax.tree.map(lambda x: x[0], stack.entries)) is not None:
        return measure
    evaluate_stack = _compile_perturbed(compile_probe, lambda *x: {metric: compute_metric(*x)})
    try:
        probe = AggregateProbe(
            evaluate_stack,
            [stack._replace(indices=np.zeros(1, np.int32))],
            take_single_batch,
            metric,
            checks_monotonicity=True,
        )
        if probe.is_scale_invariant():
            return measure
        return _add_permuted_outputs(probe, measure, metric, _count_batches(measure))
    except _CALLBACK_ERRORS:  # a classifier's loss accepts any logits
        return measure


def _compile_perturbed(
    compile_probe: Compile, compute_outputs: Callable[..., Any]
) -> Callable[..., Any]:
    """Return the `evaluate_stack` of an `AggregateProbe`."""

    @compile_probe
    def run_perturbed(context: Any, stack: Batches, index: Any, perturbation: Perturbation) -> Any:
        def evaluate_batch(batch: Batches) -> Any:
            logits = LogitFunction(compute_outputs, (*context, batch.entries, ({},)))
            layer_index: Any = jnp.where(batch.indices == index, perturbation.layer_index, -1)
            in_batch = perturbation._replace(layer_index=layer_index)
            return logits.compute_perturbed_outputs(in_batch), logits.count_rows()

        return jax.lax.map(evaluate_batch, stack)

    def evaluate_stack(stack: Batches, *scalars: Any) -> Any:
        arrays = jax.tree.map(
            lambda x: np.asarray(x, np.int32 if isinstance(x, int) else np.float32), scalars
        )
        return run_perturbed(stack, *arrays)

    return evaluate_stack


def _add_aggregated_score(
    compile_probe: Compile, evaluate: Callable[..., Any], measure: Measure, metric: str
) -> Measure:
    def compute_outputs(*arguments: Any) -> Any:
        return evaluate(*arguments)[0]

    evaluate_stack = _compile_perturbed(compile_probe, compute_outputs)
    (only_pass,) = measure.passes
    stacks: Any = only_pass.get_batches(0, 0)
    host_probe = AggregateProbe(evaluate_stack, stacks, only_pass.combine, metric)
    if host_probe.is_scale_invariant():
        return measure

    # Outputs that are losses are mixed before `aggregate`, which may then apply any function.
    try:
        probe_tree = _probe_outputs(compile_probe, compute_outputs, measure, None, False)
    except _NoGradientError:
        probe_tree = None
    probes, structure = jax.tree.flatten(probe_tree, lambda x: isinstance(x, SaturationProbe))
    is_loss = [is_saturating(probe.values, is_strict=False) for probe in probes]
    output_mask = jax.tree.unflatten(structure, is_loss)
    if any(is_loss) and host_probe.combines_losses(output_mask):
        label_count = _estimate_label_count(measure, probes[is_loss.index(True)])

        def mix_losses(logits: LogitFunction, true: Any) -> Any:
            noisy = logits.compute_noisy_outputs(label_count)
            return jax.tree.map(lambda flag, x, y: x if flag else y, (output_mask,), noisy, true)

        return _add_noisy_outputs(measure, metric, None, mix_losses)
    return _add_permuted_outputs(host_probe, measure, metric, 1)


def _add_permuted_outputs(
    host_probe: AggregateProbe, measure: Measure, metric: str, repeat_count: int
) -> Measure:
    """Mix the scores on the host. The set has `repeat_count` times the probe's batches."""
    masks, is_pure = host_probe.find_saturating_columns()
    if not (row_count := repeat_count * host_probe.count_labels(masks)):
        return measure
    is_geometric = is_pure and host_probe.is_exponential()
    return dataclasses.replace(
        _add_noisy_outputs(measure, metric, masks, lambda x, _: x.compute_permuted_outputs()),
        mix_scores=functools.partial(_mix_scores, 1 / (row_count + 1), is_geometric),
    )


def _probe_outputs(
    compile_probe: Compile,
    function: Callable[..., Any],
    measure: Measure,
    masks: ColumnMasks | None,
    measures_gradients: bool,
) -> Any:
    """Return a `SaturationProbe` for each output on the first batch, or None if there is none."""

    def probe_entry(context: Any, entry: Any) -> Any:
        logits = LogitFunction(function, (*context, entry, ({},)), masks)
        try:
            return logits.probe_saturation(measures_gradients=measures_gradients)
        except (TypeError, ValueError) as error:
            raise _NoGradientError from error

    stack = next(iter(measure.passes[0].get_batches(0, 0)))
    try:
        return compile_probe(probe_entry)(jax.tree.map(lambda x: x[0], stack.entries))
    except (TypeError, *_CALLBACK_ERRORS):  # a run-time check rejects the synthetic weights
        return None


def _count_batches(measure: Measure) -> int:
    return sum(len(stack.indices) for stack in measure.passes[0].get_batches(0, 0))


def _estimate_label_count(measure: Measure, probe: SaturationProbe) -> float:
    return _count_batches(measure) * float(probe.label_count)


def _add_noisy_outputs(
    measure: Measure,
    metric: str,
    masks: ColumnMasks | None,
    compute_noisy: Callable[[LogitFunction, Any], Any],
) -> Measure:
    """Extend the outputs of each pass by `compute_noisy(logit_function, outputs)`."""

    def evaluate_both(current: Pass, *arguments: Any) -> tuple[Any, Any]:
        def compute_ranked(*arguments: Any) -> tuple[Any, ...]:
            outputs = current.function(*arguments)
            has_metrics = current.combine is take_single_batch
            return ({metric: outputs[0][metric]},) if has_metrics else outputs

        # XLA computes the predictions once, since both calls have the same ones.
        true_arguments, noisy_arguments = ((*arguments[:-1], (x,)) for x in arguments[-1])
        true = current.function(*true_arguments)
        return true[0], compute_noisy(LogitFunction(compute_ranked, noisy_arguments, masks), true)[
            0
        ]

    passes = [
        Pass(functools.partial(evaluate_both, x), x.get_batches, x.combine) for x in measure.passes
    ]
    return Measure(passes, measure.names, metric)


def _mix_scores(
    weight: float, is_geometric: bool, true: np.ndarray, permuted: np.ndarray
) -> np.ndarray:
    with np.errstate(all="ignore"):
        if is_geometric:  # a perplexity, whose logarithm is the mean loss
            return true * (permuted / true) ** weight
        return (1 - weight) * true + weight * permuted
