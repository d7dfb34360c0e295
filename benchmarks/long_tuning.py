"""The race of `tuning`, against studies that are four times as long."""

from benchmarks import tuning

NAMES = "physics-informed 32", "airfoil CFD 128", "airfoil noise 256", "transformer 64"


def rows(options):
    problems = [
        (name, make_problem, 4 * step_count)
        for name, make_problem, step_count in tuning.list_problems(options)
        if name in NAMES or options.quick
    ]
    yield from tuning.race_problems(problems, [10, 25, 50], 25, options, False)
