"""Whole sweeps, compile time included, beside the fastest hand-written optax form.

Each row's note gives its arithmetic floor: the time that its matrix products and convolutions would
take at the best float32 matrix rate measured in the same run.
"""

import dataclasses
import functools
import statistics
import warnings

import jax
import numpy as np
import optax

import gradtransforms as gt
from benchmarks import arithmetic, ppo, workloads
from benchmarks.handwritten import FORMS, Handwritten
from benchmarks.timing import Row, Timing, timed
from gradtransforms.execution import compilation_cache

ADAM = {"Adam": (gt.adam, optax.adam, 1e-4, 3e-2)}
FIVE = {
    "SGD": (gt.sgd, optax.sgd, 1e-3, 0.2),
    "momentum": (*(functools.partial(x.sgd, momentum=0.9) for x in (gt, optax)), 1e-3, 0.1),
    "AdaGrad": (
        gt.adagrad,
        functools.partial(optax.adagrad, initial_accumulator_value=0, eps=1e-16),
        1e-3,
        0.3,
    ),
    "RMSProp": (gt.rmsprop, functools.partial(optax.rmsprop, eps_in_sqrt=False), 1e-4, 1e-2),
    **ADAM,
}
"""Our optimizer, optax's with the same arithmetic, and the range of rates."""


@dataclasses.dataclass
class Case:
    name: str
    workload: workloads.Workload | gt.Algorithm
    trials: int
    steps: int
    seeds: int = 1
    optimizers: dict = dataclasses.field(default_factory=lambda: ADAM)
    target: float = 1
    tolerance: float = 0.02
    """The relative difference allowed between the two sides' scores of the median run."""

    def __str__(self):
        return (
            f"{self.name}, {self.trials * len(self.optimizers):,} x {self.seeds} x {self.steps:,}"
        )

    def run_sweep(self, **options):
        factories = {name: ours for name, (ours, *_) in self.optimizers.items()}
        trials = {
            name: {"learning_rate": np.geomspace(low, high, self.trials)}
            for name, (*_, low, high) in self.optimizers.items()
        }
        with warnings.catch_warnings(action="ignore"):
            options |= {"steps": self.steps, "seeds": self.seeds, "progress": False}
            return gt.sweep(self.workload.task(), factories, trials, **options)

    def build_peers(self):
        """The hand-written sweep of each optimizer."""
        sizes = self.seeds, self.steps
        return [
            Handwritten(self.workload, peer, np.geomspace(*ends, self.trials), *sizes)
            for _, peer, *ends in self.optimizers.values()
        ]

    def build_peer_sweep(self, form):
        """A function that runs the hand-written sweep, and returns scores by trial and seed."""
        sweeps = [FORMS[form](peer) for peer in self.build_peers()]
        return lambda: np.concatenate([sweep()[0] for sweep in sweeps])

    def select_forms(self):
        """The forms that may be the fastest, and whether the fastest takes more than 6 s."""
        estimates = {form: estimate_seconds(self, form) for form in FORMS}
        fastest = min(estimates.values())
        forms = [form for form, seconds in estimates.items() if seconds < 1.3 * fastest]
        return forms, fastest * len(self.optimizers) > 6


class PPOCase(Case):
    """A case whose `workload` is the PPO `Algorithm`. Both sides call the same step."""

    def run_sweep(self, **options):
        options |= {"steps": self.steps, "seeds": self.seeds, "progress": False}
        trials = ppo.make_trials(self.trials)
        with warnings.catch_warnings(action="ignore"):
            return gt.sweep(self.workload, trials=trials, maximize=True, **options)

    def build_peers(self):
        trials = ppo.make_trials(self.trials)
        return [ppo.HandwrittenPPO(self.workload, trials, self.seeds, self.steps)]

    def select_forms(self):
        """Time every form in full: `estimate_seconds` would scale the evaluation with the steps."""
        return list(FORMS), True


def cold(function):
    """Time a call that finds nothing traced or compiled."""
    jax.clear_caches()
    compilation_cache.clear_cache()
    return timed(function)


def estimate_seconds(case, form):
    """A form's whole time, from its compile time and a short run with the last optimizer."""
    trials = 1 if "per run" in form else case.trials
    steps = min(case.steps, max(2, case.steps // (6 if "per run" in form else 40)))
    last = dict([*case.optimizers.items()][-1:])
    short_case = dataclasses.replace(case, trials=trials, steps=steps, optimizers=last)
    short = short_case.build_peer_sweep(form)
    first, again = cold(short)[0], timed(short)[0]
    return first - again + again * case.steps / steps * case.trials / trials


def assert_same_scores(case, result, theirs):
    """Rounding grows along an unstable run, so compare the typical run and our winner."""
    ours = result.seed_scores
    both = np.isfinite(ours) & np.isfinite(theirs)
    scale = np.maximum(ours[both], 1e-6)
    assert np.median(abs(ours[both] - theirs[both]) / scale) < case.tolerance
    expected = theirs[result.best.trial].mean()
    np.testing.assert_allclose(result.best.score, expected, rtol=0.15, atol=1e-6)


def measure_case(case, rounds):
    sides, is_long = case.select_forms()
    samples = {name: [] for name in ["ours", *sides]}
    for _ in range(min(rounds, 2) if is_long else rounds):
        seconds, result = cold(case.run_sweep)
        samples["ours"].append(seconds)
        for form in sides:
            seconds, scores = cold(case.build_peer_sweep(form))
            samples[form].append(seconds)
            assert_same_scores(case, result, scores)
        sides = [min(sides, key=lambda form: min(samples[form]))]
    return Row(
        str(case), Timing.of(samples["ours"]), sides[0], Timing.of(samples[sides[0]]), case.target
    )


def list_cases(options):
    if options.quick:
        yield Case("digits MLP 8", workloads.digits_mlp(8, 1), 3, 10, 2)
        yield PPOCase("PPO CartPole 8", ppo.build_algorithm(8, 2), 2, 2)
        return
    yield Case("quadratic", workloads.quadratic(), 4, 1000)
    yield Case("quadratic", workloads.quadratic(), 10_000, 1000)
    yield Case("digits MLP 128, five optimizers", workloads.digits_mlp(), 8, 800, 1, FIVE)
    yield Case("digits MLP 400", workloads.digits_mlp(400), 12, 400)
    yield Case("digits conv 8", workloads.digits_conv(8), 4, 500)
    yield Case("digits conv 32", workloads.digits_conv(32), 16, 300)
    # CartPole amplifies rounding: two hand-written forms can differ by 10% on an unsolved run.
    yield PPOCase("PPO CartPole 32", ppo.build_algorithm(32, 16), 4, 60, tolerance=0.15)
    yield PPOCase("PPO CartPole 64", ppo.build_algorithm(64, 16), 12, 60, tolerance=0.15)
    if data := options.data:
        yield Case("airfoil noise 32", workloads.airfoil_noise(data, 32), 4, 2000)
        yield Case(
            "airfoil noise 64, five optimizers",
            workloads.airfoil_noise(data),
            16,
            1000,
            3,
            FIVE,
            1.5,
        )
        yield Case("airfoil CFD 12", workloads.airfoil_cfd(data, 12), 10_000, 100)
        yield Case("airfoil CFD 96", workloads.airfoil_cfd(data, 96, 3), 32, 1000)
        yield Case("transformer 32", workloads.transformer(data, 32, 1), 4, 300)
        yield Case("transformer 128", workloads.transformer(data, 128, 2), 6, 60)
        yield Case("sparse text", workloads.sentiment(data), 64, 3000)


def describe_floor(case, matrix_rate):
    flops = sum(peer.count_flops() for peer in case.build_peers())
    if not flops:
        return "no matrix products"
    return f"floor {Timing(flops / matrix_rate)} for {flops / 1e9:,.4g} GFLOP"


def rows(options):
    selected = [case for case in list_cases(options) if options.only in case.name]
    if not selected:
        return
    matrix_rate = arithmetic.measure_matrix_rate([128] if options.quick else [256, 512, 1024, 2048])
    yield Row("Best float32 matrix rate", note=f"{matrix_rate / 1e9:,.0f} GFLOP/s")
    ratios = []
    for case in selected:
        row = measure_case(case, 1 if options.quick else options.rounds)
        yield row._replace(note=describe_floor(case, matrix_rate))
        ratios.append(row.ratio)
    yield Row("Geometric mean", target=2, note=f"{statistics.geometric_mean(ratios):.2f}x")
