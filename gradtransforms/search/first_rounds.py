"""An optimizer's first rounds: timing runs, the user's trials, a scan of rates, and a bracket."""

import math
from collections.abc import Sequence

import numpy as np

from gradtransforms.search.budget import MIN_RUN_STEPS, TIME_MARGIN, Budget
from gradtransforms.search.history import History, Round
from gradtransforms.search.sampling import sample_settings
from gradtransforms.search.scheduled import DECAY, RATE
from gradtransforms.search.space import RATE_RANGE, Candidate, SearchSpace

_SCAN_EXPONENTS = range(-6, 1)
_BRACKET_FACTORS = 1, 0.3, 0.1, 3
"""Of the best rate in a scan, whose early ranking favors high rates."""
_LIKELY_RATES = {"adamw": (1e-3, 1e-4, 1e-2, 3e-3), "muon": (1e-2, 3e-2, 3e-3, 1e-3)}
_LIKELY_RATES["soap"] = _LIKELY_RATES["muon"]
"""For the default optimizers, where runs are too short for a scan. The likeliest is first."""
_MIN_SCANNED_STEPS = 200
_MIN_FIRST_STEPS, _MAX_FIRST_STEPS = 100, 2000
_MAX_TIMING_STEPS = 256
_LONG_DECAY = 0.9
"""It ends lower than a decay over half of the run, but no run can continue from its midpoint."""


class FirstRounds:
    def __init__(
        self, space: SearchSpace, names: list[str], history: History, budget: Budget
    ) -> None:
        self._space, self._names, self._history, self._budget = space, names, history, budget

    def propose_round(self, name: str, remaining_seconds: float) -> Round | None:
        """Return None once the optimizer has had its bracket, or if there is no time for that."""
        history, space, budget = self._history, self._space, self._budget
        if history.get_rounds("bracket", name):
            return None
        started = history.get_candidates("initial", name) + history.get_candidates("scan", name)
        step_count = budget.step_count or (started[0].step_count if started else 0)
        if not step_count:
            if timing := self._propose_timing_run(name, remaining_seconds):
                return timing
            if not (step_count := self._count_first_steps(name, remaining_seconds)):
                return None
        if not started and (initial := space.list_initial_candidates(name, step_count)):
            return budget.make_round("initial", initial)
        prior = space.make_prior(name, step_count)
        if budget.step_count and space.is_built_in(name, "decay_fraction"):
            prior = prior.replace_values({"decay_fraction": _LONG_DECAY})
        starts = [prior]
        has_time = bool(budget.step_count) or (
            budget.estimate_bracket_seconds(prior) < remaining_seconds / 8
        )
        if space.is_built_in(name, RATE):
            kind, rates = self._select_rates(prior)
            starts = [prior.replace_values({RATE: float(f"{x:.2g}")}) for x in rates]
            if kind == "scan":
                return budget.make_round(kind, starts, 16)
            if has_time and space.is_built_in(name, DECAY):
                starts += [x.replace_values({DECAY: 1.0}) for x in starts]
        count = budget.count_bracket_trials(name) * (1 + has_time)
        return budget.make_round("bracket", sample_settings(space, starts, count), 16)

    def _propose_timing_run(self, name: str, remaining_seconds: float) -> Round | None:
        """Return successively longer runs at a low rate, until one is long enough to time."""
        rounds, step_count = self._history.get_rounds("timing", name), MIN_RUN_STEPS
        if rounds:
            if rounds[-1] is not self._history.rounds[-1]:
                return None
            step_count = 4 * rounds[-1].candidates[0].step_count
            # The first steps are slow, so the first timing is an overestimate.
            fraction = 1 / 16 if len(rounds) == 1 else 1 / 40
            seconds = step_count * self._history.estimate_timing(name).step_seconds
            if step_count > _MAX_TIMING_STEPS or seconds > fraction * remaining_seconds:
                return None
        values = {RATE: 1e-4} if self._space.is_built_in(name, RATE) else {}
        candidate = self._space.make_prior(name, step_count).replace_values(values)
        return self._budget.make_round("timing", [candidate])

    def _count_first_steps(self, name: str, remaining_seconds: float) -> int:
        """Return the length of an optimizer's first runs, or 0 if there is no time for them."""
        budget, count = self._budget, len(self._names)
        max_seconds = TIME_MARGIN * remaining_seconds / budget.count_bracket_waves(name)
        if earlier := self._history.get_candidates("bracket"):  # each optimizer gets the same time
            seconds = budget.estimate_seconds(earlier[0])
            return budget.count_steps(name, seconds) if seconds < max_seconds / 2 else 0
        max_steps = budget.count_steps(name, max_seconds) // count
        if max_steps < 2 * _MIN_FIRST_STEPS:  # too few for a second length
            return max(MIN_RUN_STEPS, max_steps)
        return int(np.clip(max_steps // 5, _MIN_FIRST_STEPS, _MAX_FIRST_STEPS)) // 20 * 20

    def _select_rates(self, prior: Candidate) -> tuple[str, Sequence[float]]:
        """Return the kind of the next round, and its rates."""
        name, first, space = prior.optimizer, self._names[0], self._space
        shares_rates = name != first and space.shares_rates(name, first)
        if shares_rates and (best := self._history.get_best_candidate(first)):
            return "bracket", [best.get_value(RATE) * x for x in _BRACKET_FACTORS]
        if not (scores := self._get_scanned_rates(name)):
            is_short = not self._budget.step_count and prior.step_count < _MIN_SCANNED_STEPS
            if is_short and space.is_default:
                is_ranked = prior.step_count >= _MIN_FIRST_STEPS
                count = None if is_ranked else max(2, int(self._budget.count_parallel_trials(name)))
                return "bracket", _LIKELY_RATES[name][:count]
            return "scan", [10.0**x for x in _SCAN_EXPONENTS]
        tied = [rate for rate, value in scores.items() if value == min(scores.values())]
        rate = tied[0 if math.isinf(min(scores.values())) else len(tied) // 2]
        further = {min(scores): [rate / 10, rate / 100], max(scores): [rate * 10]}.get(rate, [])
        if further := [x for x in further if RATE_RANGE.from_hyperparam(float(f"{x:.2g}"))]:
            return "scan", further
        return "bracket", [rate * x for x in _BRACKET_FACTORS]

    def _get_scanned_rates(self, name: str) -> dict[float, float]:
        """Return the score of each rate that has been scanned, from the lowest rate up."""
        scores: dict[float, float] = {}
        for round_ in self._history.get_rounds("scan", name):
            values = self._history.get_rung_scores(round_.candidates, round_.rung or 0)
            scores |= zip((x.get_value(RATE) for x in round_.candidates), values)
        return dict(sorted(scores.items()))
