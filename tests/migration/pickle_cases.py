"""The optimizers stored in `pickles/`, and the script that stores them for a new release.

Run `python -c "import pickle_cases; pickle_cases.write_fixture('1_2_3')"` with that release and
this directory on the path. Never regenerate a fixture. The fixtures name the functions and the
classes in this module, so keep their names.
"""

import pickle
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.training.train_state import TrainState

import gradtransforms as gt

DIRECTORY = Path(__file__).with_name("pickles")
STORED_STEP_COUNT, LATER_STEP_COUNT = 6, 3
SHAPES = {"kernel": (4, 3), "bias": (3,)}
MATRIX_SHAPES = SHAPES | {"embedding": (5, 3), "conv": {"kernel": (2, 3, 4)}}
# 0.2.0 misread the layout of each kernel here, except that of "dense".
MISREAD_SHAPES = {
    "dense": SHAPES,
    "layers": {"depthwise": {"kernel": (2, 3, 1, 4), "bias": (2, 4)}},
    "up": {"kernel": (3, 3, 3, 2), "bias": (3,)},
}


def compute_rate(count):
    return 0.1 / (1 + count)


def select_matrices(params):
    return jax.tree.map(lambda x: x.ndim > 1, params)


def select_norms(params):
    return jax.tree.map(lambda x: gt.norms.Spectral() if x.ndim > 1 else gt.norms.L2(), params)


class Smoothed(gt.Rule):
    beta: gt.Decay
    power: int

    slots = ("mu",)

    def update(self, g, t, mu):
        mu = self.beta.average(mu, g**self.power)
        return mu, (mu,)


class LargestRow(gt.norms.Norm):
    def unit(self, g):
        return jax.vmap(gt.norms.L2().direction)(g)


def build_objects():
    """Return an instance of each class that no case names, and optimizers to compare by repr."""
    params = generate_tree(MATRIX_SHAPES | {"conv": SHAPES}, jnp.float32, 0)
    norms = {"a": gt.norms.L2(), "b": gt.norms.Linf(), "c": LargestRow()}
    return {
        "norms": gt.steepest_descent(compute_rate, norms),
        "muon": gt.muon(0.1, matrices=gt.MatrixAxes(0, 1), adam_learning_rate=compute_rate),
        "sparse_rows": gt.SparseRows([2, 0, -1], [1.0, 5.0, 9.0]),
        "routing": gt.routing(gt.muon(0.1), params),
        "diagnosis": gt.diagnose(lambda x: jnp.sum(x**2), jnp.ones(2), {}),
        "flow": gt.problems.joukowski(0.1, 0.05, 0.0, 0.25),
    }


def build_cases(release):
    """Return `(tx, shapes, dtype)` by name. optax.chain does not pickle, so a chain is a list."""
    mask, schedule = {"kernel": True, "bias": False}, gt.warmup_cosine(0.1, 2, 20)
    optimizers = {
        "sgd": gt.sgd(0.1),
        "momentum": gt.sgd(compute_rate, 0.9, nesterov=True, weight_decay=0.1, mask=mask),
        "adagrad": gt.adagrad(0.1, 0.1, lazy=True),
        "rmsprop": gt.rmsprop(0.1, centered=True, momentum=0.5),
        "adam": gt.adam(schedule, mu_dtype=jnp.bfloat16),
        "adamw": gt.adamw(schedule, weight_decay=compute_rate, mask=select_matrices),
        "sign_sgd": gt.sign_sgd(0.1),
        "lion": gt.lion(0.1),
        "lp": gt.steepest_descent(0.1, gt.norms.Lp(3), momentum=0.5),
        "norm_tree": gt.steepest_descent(
            0.1, {"kernel": gt.norms.Spectral(), "bias": gt.norms.L1()}
        ),
        "norm_function": gt.steepest_descent(0.1, select_norms, normalize=True),
        "user_rule": gt.optimizer(Smoothed(gt.Decay.of("beta", 0.5), 3), 0.1),
        "trace": gt.trace(0.9),
        "narrow_trace": gt.trace(0.9, accumulator_dtype=jnp.bfloat16),
        "scale_by_rss": gt.scale_by_rss(),
        "scale_by_rms": gt.scale_by_rms(),
        "scale_by_adam": gt.scale_by_adam(),
        "chain": [gt.scale_by_rms(), gt.trace(0.5), gt.sgd(schedule)],
    }
    cases = {name: (tx, SHAPES, jnp.float32) for name, tx in optimizers.items()}
    cases["bfloat16_params"] = gt.adam(0.01), SHAPES, jnp.bfloat16
    choices = {"kernel": True, "bias": None, "embedding": False, "conv": gt.MatrixAxes(1, 2)}
    matrix_optimizers = {
        "muon": gt.muon(0.1),
        "muon_tree": gt.muon(0.1, matrices=choices, nesterov=False, ns_steps=8),
        "muon_function": gt.muon(0.1, matrices=select_matrices, ns_steps=8, weight_decay=0.1),
        "soap": gt.soap(0.1, precondition_frequency=4),
        "soap_limited": gt.soap(schedule, max_precondition_size=2, weight_decay=0.1),
    }
    cases |= {name: (tx, MATRIX_SHAPES, jnp.float32) for name, tx in matrix_optimizers.items()}
    if release != "0_1_0":
        cases["state_dtype"] = gt.adam(0.1, state_dtype=jnp.bfloat16), SHAPES, jnp.bfloat16
        cases["misread_muon"] = gt.muon(0.1, adam_learning_rate=0.2), MISREAD_SHAPES, jnp.float32
        cases["misread_soap"] = gt.soap(0.1), MISREAD_SHAPES, jnp.float32
    return cases


def generate_tree(shapes, dtype, seed):
    rng = np.random.RandomState(seed)  # unlike Generator's, its stream is frozen
    return jax.tree.map(
        lambda shape: rng.normal(size=shape).astype(dtype),
        shapes,
        is_leaf=lambda x: isinstance(x, tuple),
    )


def write_fixture(release):
    """Store each case's pickled TrainState, its gradients, and the parameters 3 steps later."""
    fixture = {}
    for name, (tx, shapes, dtype) in build_cases(release).items():
        step_count = STORED_STEP_COUNT + LATER_STEP_COUNT
        params, *gradients = (generate_tree(shapes, dtype, i) for i in range(1 + step_count))
        chained = optax.chain(*tx) if isinstance(tx, list) else tx
        state = TrainState.create(apply_fn=None, params=params, tx=chained)
        for grads in gradients[:STORED_STEP_COUNT]:
            state = state.apply_gradients(grads=grads)
        pickled = pickle.dumps(state.replace(tx=tx), protocol=5)
        for grads in gradients[STORED_STEP_COUNT:]:
            state = state.apply_gradients(grads=grads)
        final_params = jax.tree.map(np.asarray, state.params)
        fixture[name] = {"pickle": pickled, "gradients": gradients, "final_params": final_params}
    with (DIRECTORY / f"{release}.pickle").open("xb") as file:
        pickle.dump(fixture, file, protocol=5)


def write_object_fixture(release):
    """Store the pickle and the repr of each of `build_objects()`."""
    fixture = {
        name: (pickle.dumps(x, protocol=5), format_repr(x)) for name, x in build_objects().items()
    }
    with (DIRECTORY / f"{release}_objects.pickle").open("xb") as file:
        pickle.dump(fixture, file, protocol=5)


def format_repr(value):
    return re.sub(r" at 0x\w+", "", repr(value))
