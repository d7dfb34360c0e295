"""The sampler of `tune`, which runs the rounds that a `RoundProposer` proposes."""

import time

import numpy as np

from gradtransforms.search import halving
from gradtransforms.search.history import History, Round
from gradtransforms.search.proposer import RoundProposer
from gradtransforms.search.space import SearchSpace
from gradtransforms.study.run_table import RUNG_DIVISORS, SCORED, Status
from gradtransforms.study.sampler import StudyProtocol

_MIDPOINT_RUNG = len(RUNG_DIVISORS) - 1


def run_search(
    study: StudyProtocol, space: SearchSpace, names: list[str], step_count: int | None
) -> list[str]:
    """Search the optimizers in `names`, and return warnings. Raise `TimeoutError` on no result."""
    history, decisions = History(study), study.decisions
    proposer = RoundProposer(space, names, step_count, history)
    while True:
        remaining_seconds = decisions.deadline - time.monotonic()
        proposal = proposer.propose_round(remaining_seconds) if remaining_seconds > 0 else None
        if proposal is not None and step_count is None:
            proposal = proposal._replace(remaining_seconds=remaining_seconds)
        if (proposal := decisions.broadcast_decision(proposal)) is None:
            break
        round_ = Round.from_json(proposal)
        step_counts = [candidate.step_count for candidate in round_.candidates]
        new_trials = space.make_trials(round_.candidates)
        trials = study.add_trials(new_trials, step_counts, round_.eval_intervals)
        history.record_round(round_, trials)
        if not decisions.is_replaying():
            _run_round(study, history)

    if history.rounds:
        study.stop_all_runs()
    if not history.rounds or not (
        study.table.has_status(slice(None), *SCORED).all(1).any()
        or study.table.has_status(slice(None), Status.DIVERGED).any()
    ):
        raise TimeoutError(
            "seconds ran out before one short run was compiled, trained and evaluated. Give more "
            "seconds, or give steps."
        )
    # Timing runs use an untuned rate, so they are ranked only if nothing else is.
    timing_trials = history.get_trials(history.get_candidates("timing"))
    if np.isfinite(np.delete(study.table.get_scores(), timing_trials)).any():
        study.prune_trials(timing_trials, discard_scores=True)
    elif timing_trials.size:
        return ["There was time for only a few steps, so nothing was tuned. Give more seconds."]
    return []


def _run_round(study: StudyProtocol, history: History) -> None:
    round_ = history.rounds[-1]
    trials = history.get_trials(round_.candidates)
    if round_.kind == "scan":  # its best trials stay paused for the bracket
        study.train_trials(trials, round_.rung)
        return
    for parent, child in zip(history.get_trials(round_.parents), trials):
        study.continue_trial(parent, child)
    study.prune_trials(np.setdiff1d(list(history.trials.values()), trials))
    if round_.rung is not None:
        trials = halving.prune_bracket(study, [trials], round_.rung)
    study.train_trials(trials, _MIDPOINT_RUNG if round_.pauses else None)
    if round_.pauses:
        study.save_branch_points(trials)
