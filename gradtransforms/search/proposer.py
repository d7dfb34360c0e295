"""Proposes each round of trials from the rounds so far. It reads only the run table.

After each optimizer's first rounds, brackets sample around the best candidate. Under a time budget,
runs pause at their midpoint, where their length is decided, and grow while that improves the score.
"""

from gradtransforms.search.budget import TIME_MARGIN, Budget, round_steps
from gradtransforms.search.first_rounds import FirstRounds
from gradtransforms.search.history import History, Round
from gradtransforms.search.sampling import sample_neighbors
from gradtransforms.search.space import Candidate, SearchSpace

_LENGTH_FACTOR = 4
_SCALES = 1, 0.5, 0.25, 0.12
"""The size of the sampled region, by the number of rounds at this length that improved nothing."""
_MAX_REFINEMENTS, _MAX_FAILURES, _MAX_TIMED_FAILURES = 6, 3, 12


class RoundProposer:
    def __init__(
        self, space: SearchSpace, names: list[str], step_count: int | None, history: History
    ) -> None:
        """`step_count` is None under a time budget."""
        self._space, self._names, self._history = space, names, history
        self._budget = Budget(history, step_count)
        self._first_rounds = FirstRounds(space, names, history, self._budget)

    def propose_round(self, remaining_seconds: float) -> Round | None:
        history = self._history
        if history.rounds and history.rounds[-1].pauses and history.get_paused_candidates():
            return self._propose_second_half(remaining_seconds)
        if not (history.get_rounds("refine") or history.get_rounds("lengthen")):
            for name in self._names:
                if proposal := self._first_rounds.propose_round(name, remaining_seconds):
                    return proposal
        if (best := history.get_best_candidate()) is None:
            return None
        if self._budget.step_count is None:
            return self._propose_timed_round(best, remaining_seconds)
        if len(history.get_rounds("refine")) < _MAX_REFINEMENTS:
            return self._propose_refinement(best, _MAX_FAILURES)
        return None

    def _propose_second_half(self, remaining_seconds: float) -> Round:
        """Finish the paused runs. If they are the last, fit their lengths to the time left."""
        history, budget = self._history, self._budget
        paused, latest = history.get_paused_candidates(), history.rounds[-1]
        wave_count = max(1, len(paused) / budget.count_parallel_trials(paused[0].optimizer))
        half_seconds = wave_count * max(map(budget.estimate_seconds, paused)) / 2
        if latest.kind == "lengthen":  # the clock includes every overhead
            half_seconds = max(half_seconds, latest.remaining_seconds - remaining_seconds)
        ratio = (1 + TIME_MARGIN * remaining_seconds / half_seconds) / 2
        is_last = all(history.get_rounds("bracket", x) for x in self._names)
        needs_fitting = ratio < 1 or (is_last and 1.1 < ratio < _LENGTH_FACTOR)
        if needs_fitting and history.can_continue(paused):
            lengths = (round_steps(ratio * x.step_count) for x in paused)
            children = list(filter(None, map(self._space.make_continuation, paused, lengths)))
            if len(set(children) - history.trials.keys()) == len(paused):
                kind = "lengthen" if ratio > 1.5 else "finish"
                return budget.make_round(kind, children)._replace(parents=paused)
        return budget.make_round("finish", paused)

    def _propose_refinement(
        self, center: Candidate, max_failures: int, count: int | None = None
    ) -> Round | None:
        """Sample around `center`, more closely after each round that did not improve on it."""
        history, budget = self._history, self._budget
        failure_count = history.count_failures(center)
        if failure_count >= max_failures:
            return None
        if budget.step_count is None and history.get_best_step(center) < center.step_count / 3:
            center = center._replace(step_count=round_steps(center.step_count / 2))
        count = count or budget.count_bracket_trials(center.optimizer)
        scale = _SCALES[failure_count % len(_SCALES)]
        neighbors = sample_neighbors(self._space, history, center, scale, count)
        return budget.make_round("refine", neighbors, 8) if neighbors else None

    def _propose_timed_round(self, best: Candidate, remaining_seconds: float) -> Round | None:
        history, budget = self._history, self._budget
        cost = budget.estimate_bracket_seconds(best)
        kinds = [x.kind for x in history.rounds if x.kind != "finish"]
        is_cheap = kinds[-2:] != ["refine"] * 2 and cost < remaining_seconds / 16
        if is_cheap and (proposal := self._propose_refinement(best, _MAX_FAILURES)):
            return proposal
        lengths = [x.step_count for x in history.trials if x.optimizer == best.optimizer]
        was_improving = history.get_best_step(best) > 0.7 * best.step_count
        longer = self._propose_longer_runs(best, remaining_seconds)
        if longer and was_improving and max(lengths) < 2 * best.step_count:
            return longer
        if budget.estimate_seconds(best) > remaining_seconds:
            return None
        parallel_count = max(1, int(budget.count_parallel_trials(best.optimizer)))
        count = None if cost < remaining_seconds else parallel_count
        return self._propose_refinement(best, _MAX_TIMED_FAILURES, count) or longer

    def _propose_longer_runs(self, best: Candidate, remaining_seconds: float) -> Round | None:
        """Lengthen the best candidates by `_LENGTH_FACTOR`, or to fill `remaining_seconds`."""
        history, space, budget = self._history, self._space, self._budget
        parallel_count = budget.count_parallel_trials(best.optimizer)
        count = max(4, int(parallel_count))
        seconds = _LENGTH_FACTOR * budget.estimate_seconds(best)
        step_count = round_steps(_LENGTH_FACTOR * best.step_count)
        if seconds * max(1, count / parallel_count) > remaining_seconds / 4:  # the last length
            count = max(1, int(parallel_count))
            seconds = TIME_MARGIN * remaining_seconds * min(1, parallel_count)
            step_count = budget.count_steps(best.optimizer, seconds)
        rescaled = space.rescale_candidate(best, step_count)
        if step_count < 1.3 * best.step_count or rescaled in history.trials:
            return None
        leaders = filter(None, map(history.get_best_candidate, self._names))
        rivals = [
            space.rescale_candidate(x, budget.count_steps(x.optimizer, seconds))
            for x in sorted(leaders, key=history.rank_candidates().index)[1:]
        ]
        # An optimizer with costlier steps gains more from time, so it may still overtake.
        slower = [x for x in rivals if 1.3 * x.step_count < step_count]
        continuation = space.make_continuation(best, step_count)
        first = continuation if step_count <= _LENGTH_FACTOR * best.step_count else None
        candidates = [first or rescaled, *slower[:1], rescaled, continuation or rescaled, *rivals]
        if len(set(candidates)) < count:
            candidates += sample_neighbors(space, history, rescaled, 0.5, count)
        candidates = sorted(
            list(dict.fromkeys(candidates))[:count], key=lambda x: x != continuation
        )
        round_ = budget.make_round("lengthen", candidates)
        return round_._replace(parents=[best] if continuation in candidates else [])
