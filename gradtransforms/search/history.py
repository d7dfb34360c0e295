"""The rounds that a search has run, and their candidates' scores and timings."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from gradtransforms.search.halving import get_rung_scores
from gradtransforms.search.space import Candidate
from gradtransforms.study.run_table import Status
from gradtransforms.study.sampler import StudyProtocol, TimingEstimate


class Round(NamedTuple):
    kind: str
    """One of "timing", "initial", "scan", "bracket", "refine", "lengthen" and "finish"."""
    candidates: Sequence[Candidate]
    eval_intervals: Sequence[int]
    """Each candidate's steps between evaluations."""
    rung: int | None = None
    """Where the candidates are first ranked. With None, none is pruned."""
    pauses: bool = False
    """Whether the runs stop at their midpoint, where the next round decides on their length."""
    remaining_seconds: float = 0
    """When it was proposed."""
    parents: Sequence[Candidate] = ()
    """For each of the first candidates, the run from whose midpoint it continues."""

    @classmethod
    def from_json(cls, stored: Any) -> Self:
        kind, candidates, *rest, parents = stored
        candidates, parents = (list(map(Candidate.from_json, x)) for x in (candidates, parents))
        return cls._make([kind, candidates, *rest, parents])


class History:
    def __init__(self, study: StudyProtocol) -> None:
        self._study = study
        self.rounds: list[Round] = []
        self.trials: dict[Candidate, int] = {}

    def record_round(self, round_: Round, trials: np.ndarray) -> None:
        """`trials` are the table's indices of the round's candidates."""
        self.rounds.append(round_)
        self.trials.update(zip(round_.candidates, trials.tolist()))

    def get_rounds(self, kind: str, name: str | None = None) -> list[Round]:
        return [
            x for x in self.rounds if x.kind == kind and name in (None, x.candidates[0].optimizer)
        ]

    def get_candidates(self, kind: str, name: str | None = None) -> list[Candidate]:
        return [x for round_ in self.get_rounds(kind, name) for x in round_.candidates]

    def get_trials(self, candidates: Sequence[Candidate]) -> np.ndarray:
        return np.array([self.trials[x] for x in candidates], int)

    def get_paused_candidates(self) -> list[Candidate]:
        """Return those that the latest round has left unfinished."""
        table, candidates = self._study.table, self.rounds[-1].candidates
        is_running = table.has_status(self.get_trials(candidates), Status.RUNNING).any(1)
        return [x for x, flag in zip(candidates, is_running) if flag]

    def can_continue(self, candidates: Sequence[Candidate]) -> bool:
        return all(map(self._study.has_branch_point, self.get_trials(candidates)))

    def estimate_timing(self, name: str) -> TimingEstimate:
        trials = [trial for x, trial in self.trials.items() if x.optimizer == name]
        return self._study.estimate_timing(trials)

    def get_rung_scores(self, candidates: Sequence[Candidate], rung: int) -> np.ndarray:
        scores = get_rung_scores(self._study.table, self.get_trials(candidates), rung)
        return np.where(np.isnan(scores), np.inf, scores)

    def compute_ranks(self, candidates: Sequence[Candidate]) -> np.ndarray:
        """Rank by final score, then pruned ones by how far they got, and diverged ones last."""
        table, trials = self._study.table, self.get_trials(candidates)
        rungs = range(table.runs.rung_score.shape[1])
        keys = [*(self.get_rung_scores(candidates, x) for x in rungs), table.get_scores(trials)]
        return np.lexsort(keys).argsort()

    def rank_candidates(self, name: str | None = None) -> list[Candidate]:
        """Return the candidates that have a score, best first."""
        excluded = self.get_candidates("timing")
        candidates = [x for x in self.trials if name in (None, x.optimizer) and x not in excluded]
        scores = self._study.table.get_scores(self.get_trials(candidates))
        return [candidates[i] for i in np.argsort(scores, kind="stable") if np.isfinite(scores[i])]

    def get_best_candidate(self, name: str | None = None) -> Candidate | None:
        return next(iter(self.rank_candidates(name)), None)

    def count_failures(self, best: Candidate) -> int:
        """Count the refinements at the length of `best`, or since it, that improved nothing."""
        count, lowest, has_best = 0, np.inf, False
        for round_ in self.rounds:
            score = self._study.table.get_scores(self.get_trials(round_.candidates)).min()
            is_relevant = has_best or round_.candidates[0].step_count == best.step_count
            count += round_.kind == "refine" and is_relevant and not score < lowest
            lowest, has_best = min(lowest, score), has_best or best in round_.candidates
        return count

    def get_best_step(self, candidate: Candidate) -> float:
        table = self._study.table
        return table.runs.scored_step[table.get_runs([self.trials[candidate]])].mean()
