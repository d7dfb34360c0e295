"""Small tasks for the demonstration, the notebooks, the tests and the benchmarks."""

from gradtransforms.problems.airfoil import airfoil, joukowski, surrogate
from gradtransforms.problems.analytic import quadratic, ravine, saddle

__all__ = ["airfoil", "joukowski", "quadratic", "ravine", "saddle", "surrogate"]
