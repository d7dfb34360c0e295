"""Plans how a group's metrics are computed, so that each is its value on the whole validation set.

A small set is evaluated as one batch, and a large one in chunks. What either assumes of `evaluate`
is verified on a sample of rows. If it does not hold, the error asks for `aggregate`.
"""

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from gradtransforms.data.arrays import remove_first_axis
from gradtransforms.data.sources import Batches
from gradtransforms.data.validation import ValidationSet, take_rows
from gradtransforms.execution.evaluation import measures
from gradtransforms.execution.evaluation.group_ids import find_repeated_group_ids, may_hold_ids
from gradtransforms.execution.evaluation.measures import Measure, Pass
from gradtransforms.execution.evaluation.row_reduction import (
    NotSeparableError,
    RowReduction,
    reduce_chunks,
)
from gradtransforms.execution.evaluation.selection import add_selection_score
from gradtransforms.execution.evaluation.untrained_model import (
    compile_on_untrained_model,
    list_aggregated_metrics,
)
from gradtransforms.tracing.jaxpr_analysis import TracedFunction

if TYPE_CHECKING:
    from gradtransforms.execution.traced_algorithm import TracedAlgorithm

JOINED_BYTES = 2**26
"""A set whose intermediate values exceed this is evaluated in chunks, if it can be."""
MAX_JOINED_BYTES = 2**30
_MIN_SAMPLE_ROWS = 16
_PRIME_ROW_COUNTS = 251, 263, 269, 271
_NO_BATCH = Batches(np.zeros(1, np.int32), None)


class _JoinError(ValueError):
    """The value on the whole set can be neither computed nor verified."""


class _RowAnalysis(NamedTuple):
    """How far the rows along an axis are from independent. A plain mean has (1, 0, True)."""

    pass_count: float
    max_total_rank: float
    is_proven: bool
    """Whether the operations alone show that it is separable, which spares compiling a test."""


def plan_evaluation(algorithm: "TracedAlgorithm") -> Measure:
    context = algorithm.context
    validation, aggregate = context.validation, context.definition.aggregate
    names = list(algorithm.first_evaluation.output[0]) if aggregate is None else []
    if aggregate is None and validation is not None and validation.batch_count > 1:
        passes = _WholeSetPlanner(algorithm, validation).plan_passes()
    else:
        batches = [_NO_BATCH] if validation is None else validation.get_batches()
        combine: Callable[..., measures.Columns] = measures.take_single_batch
        if aggregate is not None:
            combine = functools.partial(measures.apply_aggregate, aggregate)
            names = list_aggregated_metrics(algorithm, batches, combine)
        passes = [Pass(algorithm.functions.evaluate_entry, lambda *_: batches, combine)]
    measure = Measure(passes, names)
    if context.select_metric is not None and (metric := context.select_metric(names)) in names:
        return add_selection_score(algorithm, measure, metric)
    return measure


class _WholeSetPlanner:
    def __init__(self, algorithm: "TracedAlgorithm", validation: ValidationSet) -> None:
        self._algorithm, self._validation = algorithm, validation
        self._analyses: dict[int, _RowAnalysis] = {}

    def plan_passes(self) -> list[Pass]:
        reasons = []
        for axis in (0,) if self._validation.has_declared_rows else (0, 1):
            if row_counts := self._validation.count_rows(axis):
                try:
                    passes = self._plan_along_axis(axis, sum(row_counts))
                except _JoinError as error:
                    reasons.append(error)
                    continue
                if (path := self._find_repeated_group_ids(axis, sum(row_counts))) is not None:
                    message = (
                        f"the metric pools rows by the IDs in batch{path}, and an ID that occurs "
                        "in several batches could be one group or one in each (gt.minibatches "
                        "declares global rows and IDs)"
                    )
                    reasons = [_JoinError(message)]
                    break
                if axis or not self._may_be_time_major(row_counts):
                    return passes
                hint = "gt.minibatches declares rows"
                reasons.append(_JoinError(f"their first axis could be rows or time ({hint})"))
                break
        cause = reasons[0] if reasons else _JoinError("they differ in more than their row count")
        raise ValueError(
            f"A validation score is the value on all batches as one, but {cause}. Give "
            "Task(aggregate=) a function that combines each batch's outputs, such as "
            'lambda outputs: {"loss": outputs["total"].sum() / outputs["count"].sum()}.'
        ) from cause.__cause__

    def _plan_along_axis(self, axis: int, row_count: int) -> list[Pass]:
        algorithm, validation = self._algorithm, self._validation
        entry_uses = algorithm.first_evaluation.get_argument_usage()[-2]
        for (path, x), use in zip(
            jax.tree.leaves_with_path(validation.first_entry), jax.tree.leaves(entry_uses)
        ):
            if use.is_read and not x.ndim:
                raise _JoinError(f"each has one number at {jax.tree_util.keystr(path)}, not rows")
        whole_entry = validation.get_entry_type(axis, row_count)
        try:
            whole = algorithm.trace_evaluation(whole_entry)
        except Exception as error:  # user code fails on a shape in too many ways to list
            raise _JoinError("evaluating them together fails") from error
        chunk_rows = validation.get_chunk_rows(axis)
        is_large = whole.intermediate_bytes > JOINED_BYTES and row_count > chunk_rows + 1
        # A random draw moves with a row's position, so only the test of chunks allows for it.
        must_separate = whole.is_random and not validation.has_declared_rows
        if is_large or must_separate:
            try:
                if not self._analyze_rows(axis).is_proven:
                    self._assert_separable(axis, whole)
                if is_large:
                    return self._plan_chunks(axis, chunk_rows, whole_entry)
            except NotSeparableError as error:
                if must_separate:
                    raise _JoinError(f"the metric is random, and {error}") from None
                if whole.intermediate_bytes > MAX_JOINED_BYTES:
                    raise _JoinError(
                        f"that batch needs up to {whole.intermediate_bytes / 2**30:.1f} GiB, and "
                        f"the metric cannot be computed in parts, since {error}"
                    ) from None
        is_verified = (
            validation.has_declared_rows or must_separate or self._analyze_rows(axis).is_proven
        )
        if not (is_verified or self._ignores_order(axis, *self._sample_rows(axis), whole)):
            raise _JoinError("the metric depends on the order of their rows")
        joined = validation.get_chunks(axis, row_count)
        return [
            Pass(algorithm.functions.evaluate_entry, lambda *_: joined, measures.take_single_batch)
        ]

    def _find_repeated_group_ids(self, axis: int, row_count: int) -> str | None:
        algorithm, validation = self._algorithm, self._validation
        leaves = jax.tree.leaves(validation.first_entry)
        if validation.has_declared_rows or not any(map(may_hold_ids, leaves)):
            return None
        # A row count that divides no other size identifies the row axes.
        inputs = jax.tree.leaves(algorithm.first_evaluation.examples)
        sizes = {size for x in inputs for size in x.shape}
        count = next((n for n in _PRIME_ROW_COUNTS if all(x % n for x in sizes)), row_count)
        try:
            traced = algorithm.trace_evaluation(validation.get_entry_type(axis, count))
        except Exception:  # it accepts only some row counts
            count = row_count
            traced = algorithm.trace_evaluation(validation.get_entry_type(axis, count))
        return find_repeated_group_ids(traced.flatten_jaxpr(), count, validation.iter_entries)

    def _plan_chunks(self, axis: int, chunk_rows: int, whole_entry: Any) -> list[Pass]:
        algorithm, chunks = self._algorithm, self._validation.get_chunks(axis, chunk_rows)
        whole_shapes = TracedFunction(algorithm.functions.make_validation_batch, whole_entry).output
        functions, pass_counts = algorithm.functions, []

        def run_pass(index: int | None, *arguments: Any) -> tuple[Any]:
            *context, entry, (totals,) = arguments
            evaluate = functools.partial(functions.evaluate_batch, *context)
            reduction = RowReduction(evaluate, functions.make_validation_batch(entry), whole_shapes)
            pass_counts.append(reduction.pass_count)
            if index is None:
                return (reduction.compute_result(totals),)
            return (reduction.reduce_chunk(index, totals),)

        # The last chunk may have another size, and must split in the same way.
        for stack in chunks[0], chunks[len(chunks) - 1]:
            entry = remove_first_axis(stack.entries)
            examples = algorithm.first_evaluation.examples
            TracedFunction(functools.partial(run_pass, 0), *examples[:-2], entry, ({},))
        first_chunk = [jax.tree.map(lambda x: x[:1].copy(), chunks[0])]
        return [
            *(
                Pass(functools.partial(run_pass, i), lambda *_: chunks, measures.combine_totals)
                for i in range(pass_counts[0])
            ),
            Pass(
                functools.partial(run_pass, None),
                lambda *_: first_chunk,
                measures.take_single_batch,
            ),
        ]

    def _sample_rows(self, axis: int) -> tuple[Any, np.ndarray]:
        """Return a sample, and the indices of its rows."""
        # No smaller than a batch, since it may hold indices of its own rows.
        batch_rows = self._validation.get_chunk_rows(axis)
        size = max(batch_rows + batch_rows % 2, min(2 * batch_rows, _MIN_SAMPLE_ROWS))
        return self._validation.sample_rows(axis, size), np.arange(size)

    def _ignores_order(
        self, axis: int, sample: Any, rows: np.ndarray, whole: TracedFunction
    ) -> bool:
        evaluate = compile_on_untrained_model(
            self._algorithm,
            lambda evaluate, x: evaluate(self._algorithm.functions.make_validation_batch(x)),
            sample,
        )
        shuffled = take_rows(sample, axis, np.append(rows[1::2], rows[::2]))
        return _are_close(evaluate(sample), evaluate(shuffled), whole)

    def _assert_separable(self, axis: int, whole: TracedFunction) -> None:
        """Compare chunks of a sample with the sample as one batch, and with other chunks of it."""
        sample, rows = self._sample_rows(axis)
        make_batch, halves = self._algorithm.functions.make_validation_batch, rows.reshape(2, -1)
        exchanged = np.where(np.arange(halves.shape[1]) % 2, halves[::-1], halves)

        def evaluate_both_ways(evaluate: Callable[[Any], Any], entries: Any) -> tuple[Any, Any]:
            joined, *chunks = map(make_batch, entries)
            return evaluate(joined), reduce_chunks(evaluate, chunks, joined)

        first, second = (
            [sample, *(take_rows(sample, axis, chunk) for chunk in chunks)]
            for chunks in (halves, exchanged)
        )
        evaluate = compile_on_untrained_model(self._algorithm, evaluate_both_ways, first)
        (expected, chunked), (_, rechunked) = evaluate(first), evaluate(second)
        if not _are_close(chunked, rechunked, whole) or not (
            whole.is_random or _are_close(expected, chunked, whole)
        ):
            raise NotSeparableError("it combines one row with another")

    def _analyze_rows(self, axis: int) -> _RowAnalysis:
        if axis in self._analyses:
            return self._analyses[axis]
        functions = self._algorithm.functions
        chunk_rows = self._validation.get_chunk_rows(axis)
        chunk, doubled = (self._validation.get_entry_type(axis, n * chunk_rows) for n in (1, 2))

        def split_rows(*arguments: Any) -> None:
            *context, chunk, doubled = arguments
            evaluate = functools.partial(functions.evaluate_batch, *context)
            reduction = RowReduction(
                evaluate, *map(functions.make_validation_batch, (chunk, doubled))
            )
            self._analyses[axis] = _RowAnalysis(
                reduction.pass_count, reduction.max_total_rank, reduction.is_proven
            )

        try:
            TracedFunction(
                split_rows, *self._algorithm.first_evaluation.examples[:-2], chunk, doubled
            )
        except Exception:  # it is not separable, or the axis has a fixed size
            self._analyses[axis] = _RowAnalysis(math.inf, math.inf, False)
        return self._analyses[axis]

    def _may_be_time_major(self, lengths: list[int]) -> bool:
        """Whether these batches could as well have their rows on axis 1, with another value."""
        entry = self._validation.first_entry
        widths = {x.shape[1:2] for x in jax.tree.leaves(entry) if x.ndim}
        if self._validation.has_declared_rows or len(widths) > 1 or widths == {()}:
            return False
        along_first = self._analyze_rows(0)[:2]
        if along_first > (1, 0) and self._analyze_rows(1)[:2] < along_first:
            return True
        # A loader gives batches of one size and a short last one. Others may be sequences.
        if len(set(lengths[:-1])) == 1 and lengths[-1] <= lengths[0]:
            return False

        def enlarge_type(x: np.ndarray) -> jax.ShapeDtypeStruct:
            shape = (*(size + 1 for size in x.shape[:2]), *x.shape[2:])
            return jax.ShapeDtypeStruct(shape, x.dtype)

        first = self._algorithm.first_evaluation
        try:
            enlarged = self._algorithm.trace_evaluation(jax.tree.map(enlarge_type, entry))
        except Exception:  # axis 1 has a fixed size, so it holds features
            return False
        # Both readings agree on a metric that divides by no shape, such as a masked mean.
        if np.array_equal(first.list_scalars(), enlarged.list_scalars(), equal_nan=True):
            return False
        sample, columns = self._sample_rows(0)[0], np.arange(*widths.pop())
        return first.is_random or self._ignores_order(1, sample, columns, first)


def _are_close(expected: dict[str, Any], actual: dict[str, Any], whole: TracedFunction) -> bool:
    tolerance = 1e-2 if whole.uses_low_precision else 3e-5
    return all(
        math.isclose(x, y, rel_tol=tolerance, abs_tol=tolerance / 30)
        or not np.isfinite([x, y]).any()
        for x, y in zip(expected.values(), actual.values())
    )
