"""`tune` beside a 100-trial Optuna study: how soon it finds a model with as low a test loss.

`tune` gets fixed fractions of the study's time. A workload's ratio is the smallest fraction at
which its test loss, over the study's, has a median over three seeds of at most `TOLERANCE`, as it
does at every larger fraction.
"""

import functools
import itertools
import json
import statistics

import numpy as np

from benchmarks import fine_tuning, ppo, workloads
from benchmarks.sweeps import cold
from benchmarks.timing import Row, Timing
from benchmarks.tuning_peers import PeerSearch
from benchmarks.tuning_problems import PPOProblem, SupervisedProblem

TOLERANCE, SEED_COUNT = 1.02, 3


def list_problems(options):
    """Yield a name, a function from a seed to a problem, and steps for a study of a minute."""

    def wrap_workload(build, *arguments, **keywords):
        build = functools.cache(build)
        return lambda seed: SupervisedProblem(build(*arguments), seed, **keywords)

    if options.quick:
        yield "digits MLP 8", wrap_workload(workloads.digits_mlp, 8, 1), 20
        return
    yield "physics-informed 32", wrap_workload(workloads.physics_informed), 8000
    yield "PPO CartPole 32", lambda seed: PPOProblem(ppo.build_algorithm(32, 16), seed), 380
    yield "digits conv 32", wrap_workload(workloads.digits_conv, 32), 700
    yield "breast cancer 64", wrap_workload(workloads.breast_cancer), 60_000
    if data := options.data:
        yield "airfoil CFD 128", wrap_workload(workloads.airfoil_cfd, data, 128, 3), 7500
        yield "airfoil noise 256", wrap_workload(workloads.airfoil_noise, data, 256, 3), 2400
        yield "transformer 64", wrap_workload(workloads.transformer, data), 250
        yield "MiniLM's top layer", wrap_workload(fine_tuning.minilm, data, rates=(1e-5, 1e-2)), 30


def run_study(problem, step_count, key, options):
    """Return the study's seconds and test loss, from the file `options.studies` if it has them."""
    path = options.studies
    recorded = json.loads(path.read_text()) if path and path.exists() else {}
    if key not in recorded:
        search = PeerSearch(problem, step_count)
        seconds, _ = cold(lambda: search.run_optuna_study(2 if options.quick else 100))
        recorded[key] = seconds, problem.compute_test_loss(search.best_model)
        if path:
            path.write_text(json.dumps(recorded, indent=1))
    return recorded[key]


def measure_tuned_loss(problem, seconds):
    try:
        _, result = cold(lambda: problem.run_tune(seconds))
    except TimeoutError:
        return np.inf
    return problem.compute_test_loss(problem.get_tuned_model(result.best))


def describe_equal_time(problem, step_count, seconds, study_loss):
    search = PeerSearch(problem, step_count)
    cold(lambda: search.run_quasi_random_search(seconds))
    losses = study_loss, measure_tuned_loss(problem, seconds)
    losses += (problem.compute_test_loss(search.best_model),)
    return "in equal time: Optuna {:.3g}, tune {:.3g}, quasi-random {:.3g}".format(*losses)


def race_problems(problems, divisors, target, options, compares_equal_time):
    """Yield a row for each problem. `tune` gets the study's time over each of `divisors`."""
    ratios = []
    for name, make_problem, step_count in problems:
        if options.only not in name:
            continue
        times, relative_losses, notes = [], [], []
        for seed in range(1 if options.quick else SEED_COUNT):
            problem, key = make_problem(seed), f"{name}, {step_count} steps, seed {seed}"
            seconds, loss = run_study(problem, step_count, key, options)
            budgets = [4] if options.quick else [seconds / x for x in divisors]
            times.append(seconds)
            relative_losses.append([measure_tuned_loss(problem, x) / loss for x in budgets])
            if compares_equal_time and seed == 0:
                notes.append(describe_equal_time(problem, step_count, seconds, loss))
        medians = np.median(relative_losses, 0)
        reached = itertools.takewhile(lambda x: x[1] <= TOLERANCE, zip(divisors, medians))
        ratios.append(ratio := max(dict(reached), default=1))
        cells = [f"1/{x}: {y:.3g}" for x, y in zip(divisors, medians)]
        note = "; ".join([f"{ratio}x; test loss over the study's at {', '.join(cells)}", *notes])
        yield Row(name, None, "Optuna", Timing.of(times), note=note)
    if ratios:
        yield Row("Geometric mean", target=target, note=f"{statistics.geometric_mean(ratios):.1f}x")


def rows(options):
    yield from race_problems(list_problems(options), [4, 7, 10, 14, 20], 10, options, True)
