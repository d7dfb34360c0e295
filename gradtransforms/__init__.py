"""Optax-compatible optimizers that read like the textbook, and a fast sweep that tunes them."""

from gradtransforms import problems
from gradtransforms.api.paths import plot_paths, record_path
from gradtransforms.api.result import Result, load
from gradtransforms.api.sweep import sweep
from gradtransforms.api.tune import tune
from gradtransforms.core.evaluation import weights_to_evaluate
from gradtransforms.core.lookups import sparse_value_and_grad
from gradtransforms.core.moments import Decay, Root
from gradtransforms.core.rule import Rule
from gradtransforms.core.sparse import SparseRows
from gradtransforms.core.transformation import Transformation, link, optimizer
from gradtransforms.core.trees import apply_updates
from gradtransforms.data.minibatches import minibatches
from gradtransforms.geometry import norms
from gradtransforms.geometry.diagnosis import Diagnosis, diagnose
from gradtransforms.geometry.smoothness import smoothness
from gradtransforms.layout.matrices import MatrixAxes
from gradtransforms.migration.conversion import convert_state
from gradtransforms.optimizers.adagrad import adagrad, scale_by_rss
from gradtransforms.optimizers.adam import adam, adamw, scale_by_adam
from gradtransforms.optimizers.muon import muon
from gradtransforms.optimizers.rmsprop import rmsprop, scale_by_rms
from gradtransforms.optimizers.routing import routing
from gradtransforms.optimizers.schedules import warmup_cosine, warmup_stable_decay
from gradtransforms.optimizers.sgd import sgd, trace
from gradtransforms.optimizers.soap import soap
from gradtransforms.optimizers.sparse_links import clip_by_global_norm, densify
from gradtransforms.optimizers.steepest import lion, sign_sgd, steepest_descent
from gradtransforms.study.trials import grid
from gradtransforms.training.definitions import Algorithm, Task

__all__ = [
    "Algorithm", "Decay", "Diagnosis", "MatrixAxes", "Result", "Root", "Rule", "SparseRows", "Task",
    "Transformation", "adagrad", "adam", "adamw", "apply_updates", "clip_by_global_norm",
    "convert_state", "densify", "diagnose", "grid", "link", "lion", "load", "minibatches", "muon",
    "norms", "optimizer", "plot_paths", "problems", "record_path", "rmsprop", "routing",
    "scale_by_adam", "scale_by_rms", "scale_by_rss", "sgd", "sign_sgd", "smoothness", "soap",
    "sparse_value_and_grad", "steepest_descent", "sweep", "trace", "tune", "warmup_cosine",
    "warmup_stable_decay",
    "weights_to_evaluate",
]  # fmt: skip
