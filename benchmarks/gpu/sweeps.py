"""Full sweeps, pruned sweeps and `tune`, with each side in a new process."""

import functools
import warnings

import jax
import numpy as np
import optax

from benchmarks import pruning, tuning_problems
from benchmarks.gpu import cases
from benchmarks.gpu.cases import QUICK_CASE, SweepCase
from benchmarks.gpu.processes import run_isolated
from benchmarks.handwritten import Handwritten
from benchmarks.timing import Row, Timing, timed

PEER = "jit(vmap(scan))"
WARM_REPEAT_COUNT = 3
WARM_SECONDS = 3
"""Warm calls are not repeated once they have taken this long in total."""


def build_workload(case):
    """Build the workload and initialize the backend, so that neither side is timed doing so."""
    warnings.simplefilter("ignore")
    workload = case.build_workload()
    jax.block_until_ready(jax.jit(lambda x: x @ x)(np.ones((2, 2), np.float32)))
    return workload


def time_cold_and_warm(function):
    """The first call's timing, that of later calls, and the first call's result."""
    cold_seconds, result = timed(function)
    samples = []
    while len(samples) < WARM_REPEAT_COUNT and sum(samples) < WARM_SECONDS:
        samples.append(timed(function)[0])
    return Timing(cold_seconds), Timing.of(samples), result


def time_our_sweep(case):
    task = build_workload(case).task()
    return time_cold_and_warm(lambda: case.run_sweep(task).score)


def time_peer_sweep(case):
    peer = Handwritten(build_workload(case), optax.adam, case.learning_rates, 1, case.step_count)
    sweep = peer.vmap_scan()
    return time_cold_and_warm(lambda: np.asarray(sweep()[0])[:, 0])


def compare_full_sweeps(case, deadline):
    *ours, scores = run_isolated(time_our_sweep, case, deadline=deadline)
    *theirs, peer_scores = run_isolated(time_peer_sweep, case, deadline=deadline)
    note = (
        f"best score {np.nanmin(scores):.4g} against {np.nanmin(peer_scores):.4g}; scores differ "
        f"by {np.nanmedian(abs(scores / peer_scores - 1)):.1%} in the median"
    )
    yield Row(f"{case}, cold", ours[0], PEER, theirs[0], 2, note)
    yield Row(f"{case}, warm", ours[1], PEER, theirs[1], 1)


def list_full_sweeps(options):
    full_cases = [
        SweepCase(*cases.describe_mlp(128, 2), 64, 4000),
        SweepCase(*cases.describe_convnet(32), 16, 2000),
        SweepCase(*cases.describe_transformer(options.data, 512, 4, 128, 32), 8, 200),
    ]
    for case in [QUICK_CASE] if options.quick else full_cases:
        yield str(case), functools.partial(compare_full_sweeps, case, options.deadline)


def time_our_pruned_sweep(case):
    workload, settings = build_workload(case), pruning.make_settings(case.trial_count, 4)
    seconds, result = timed(
        lambda: pruning.run_sweep(workload, settings, case.step_count, prune=True)
    )
    return Timing(seconds), result.best.score


def time_peer_unpruned_sweep(case):
    workload, settings = build_workload(case), pruning.make_settings(case.trial_count, 4)
    seconds, (scores, _) = timed(pruning.build_peer_sweep(workload, settings, case.step_count))
    return Timing(seconds), float(np.nanmin(scores))


def compare_pruned_sweep(case, deadline):
    ours, score = run_isolated(time_our_pruned_sweep, case, deadline=deadline)
    theirs, peer_score = run_isolated(time_peer_unpruned_sweep, case, deadline=deadline)
    note = f"best score {score:.4g} against {peer_score:.4g}, on the same seed"
    yield Row(f"{case}, pruned, cold", ours, PEER, theirs, 1, note)


def list_pruned_sweeps(options):
    case = SweepCase(*cases.describe_transformer(options.data, 128, 2, 64, 32), 128, 2048)
    case = QUICK_CASE if options.quick else case
    yield str(case), functools.partial(compare_pruned_sweep, case, options.deadline)


def time_tune(case, budget_seconds):
    problem = tuning_problems.SupervisedProblem(build_workload(case), 0)
    seconds, result = timed(lambda: problem.run_tune(budget_seconds))
    best = result.best
    description = f"{best.optimizer} for {best.step:,} steps, of {len(result.score)} trials"
    return Timing(seconds), problem.compute_test_loss(best.params), description


def time_optuna_study(case):
    from benchmarks import tuning_peers  # it imports Optuna, which the other groups do not need

    problem = tuning_problems.SupervisedProblem(build_workload(case), 0)
    search = tuning_peers.PeerSearch(problem, case.step_count)
    seconds, _ = timed(lambda: search.run_optuna_study(case.trial_count))
    return Timing(seconds), problem.compute_test_loss(search.best_model)


def compare_tune(case, budget_seconds, deadline):
    ours, loss, description = run_isolated(time_tune, case, budget_seconds, deadline=deadline)
    work = f"tune(seconds={budget_seconds}), {case.model_name}"
    yield Row(work, ours, note=f"test loss {loss:.3g}, from {description}")
    theirs, peer_loss = run_isolated(time_optuna_study, case, deadline=deadline)
    peer = f"Optuna, {case.trial_count} trials x {case.step_count:,} steps"
    if loss <= 1.02 * peer_loss:
        note = f"a lower bound, since the budget is fixed; the peer's test loss is {peer_loss:.3g}"
        yield Row(work, ours, peer, theirs, 1, note)
    else:
        yield Row(work, None, peer, theirs, note=f"the peer's test loss is lower: {peer_loss:.3g}")


def list_studies(options):
    case = QUICK_CASE if options.quick else SweepCase(*cases.PHYSICS_INFORMED, 100, 8000)
    budget_seconds = 5 if options.quick else 20
    yield str(case), functools.partial(compare_tune, case, budget_seconds, options.deadline)
