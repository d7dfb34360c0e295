"""Optimizers and states that each release pickled. Never regenerate the fixtures."""

import functools
import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optimizer_catalog import assert_close
from pickle_cases import DIRECTORY, STORED_STEP_COUNT, build_cases, build_objects, format_repr

import gradtransforms as gt

RELEASES = "0_1_0", "0_2_0"
CASES = {release: build_cases(release) for release in RELEASES}


@functools.cache
def read_fixture(release):
    return pickle.loads((DIRECTORY / f"{release}.pickle").read_bytes())


def load_case(release, name):
    """Return the TrainState and the gradients of all steps, stacked."""
    case = read_fixture(release)[name]
    state = pickle.loads(case["pickle"])
    if isinstance(state.tx, list):
        state = state.replace(tx=optax.chain(*state.tx))
    return state, jax.tree.map(lambda *x: np.stack(x), *case["gradients"])


def continue_training(state, gradients):
    remaining = jax.tree.map(lambda x: x[STORED_STEP_COUNT:], gradients)
    return jax.lax.scan(lambda x, g: (x.apply_gradients(grads=g), None), state, remaining)[0]


def compute_average(gradients, beta):
    weights = (1 - beta) * beta ** np.arange(len(gradients))[::-1]
    return np.tensordot(weights, np.float64(gradients), 1)


@pytest.mark.parametrize(
    "release, name",
    [
        (release, name)
        for release in RELEASES
        for name in CASES[release]
        if "misread" not in name and not (release == "0_1_0" and "muon" in name)
    ],
)
def test_a_train_state_continues_as_under_its_release(release, name):
    actual = continue_training(*load_case(release, name)).params
    # 0.1.0 rounded a 16-bit moment to nearest, and an optimizer now rounds it stochastically.
    tolerance = 1e-3 if (release, name) == ("0_1_0", "adam") or "soap" in name else 1e-5
    assert_close(actual, read_fixture(release)[name]["final_params"], atol=tolerance)


@pytest.mark.parametrize("release", RELEASES)
def test_a_loaded_optimizer_equals_a_new_one_and_pickles_again(release):
    for name, (expected, *_) in CASES[release].items():
        tx = pickle.loads(read_fixture(release)[name]["pickle"]).tx
        assert pickle.loads(pickle.dumps(tx)) == tx, name
        is_mapped = any(word in name for word in ("muon", "soap", "norm_tree", "narrow_trace"))
        assert tx == expected or (release == "0_1_0" and is_mapped), name


@pytest.mark.parametrize(
    "name, adam_leaves, tolerance",
    [
        ("muon", ["bias"], 0.1),
        ("muon_tree", ["bias", "embedding"], 2e-3),
        ("muon_function", ["bias"], 2e-3),
    ],
)
def test_muon_of_0_1_0_keeps_its_routing_and_momentum(name, adam_leaves, tolerance):
    state, gradients = load_case("0_1_0", name)
    gradients = jax.tree.map(lambda x: x[: STORED_STEP_COUNT + 1], gradients)
    actual = continue_training(state, gradients).params
    for path, gradient in jax.tree.leaves_with_path(gradients):
        if path[0].key in adam_leaves:
            continue
        before, after = (
            functools.reduce(lambda x, key: x[key.key], path, tree)
            for tree in (state.params, actual)
        )
        momentum = compute_average(gradient, 0.95)
        if name != "muon_tree":
            momentum = 0.95 * momentum + 0.05 * gradient[-1]
            momentum = momentum.reshape(-1, momentum.shape[-1])
        u, _, vh = np.linalg.svd(momentum, full_matrices=False)
        decay = 0.1 * before if name == "muon_function" else 0
        direction = ((before - after) / 0.1 - decay) / (0.2 * max(momentum.shape[-2:]) ** 0.5)
        assert_close(direction, (u @ vh).reshape(before.shape), atol=tolerance)

    final_params = continue_training(*load_case("0_1_0", name)).params
    for key in adam_leaves:
        assert_close(final_params[key], read_fixture("0_1_0")[name]["final_params"][key])


@pytest.mark.parametrize("name", ["muon", "soap"])
def test_a_loaded_optimizer_starts_a_run_and_converts_its_state(name):
    state, gradients = load_case("0_1_0", name)
    assert_close(gt.convert_state(state.opt_state, state.tx, state.params).mu, state.opt_state.mu)
    grads = jax.tree.map(lambda x: x[0], gradients)
    updates, _ = jax.jit(lambda tx: tx.update(grads, tx.init(grads)))(state.tx)
    assert all(jnp.vdot(x, g) < 0 for x, g in zip(*map(jax.tree.leaves, (updates, grads))))


@pytest.mark.parametrize("name", ["misread_muon", "misread_soap"])
def test_the_state_of_a_misread_leaf_is_rejected_until_it_is_converted(name):
    state, gradients = load_case("0_2_0", name)
    with pytest.raises(AssertionError, match="depthwise.*convert_state"):
        continue_training(state, gradients)
    converted = gt.convert_state(state.opt_state, state.tx, state.params)
    final_params = continue_training(state.replace(opt_state=converted), gradients).params
    expected = read_fixture("0_2_0")[name]["final_params"]
    assert_close(final_params["dense"], expected["dense"], atol=1e-3)
    for before, after in zip(*map(jax.tree.leaves, (state.params, final_params))):
        assert 0 < abs(after - before).max() < 0.6

    # The momentum is the gradients' average, in the parameter's own coordinates.
    averages = jax.tree.map(lambda x: compute_average(x[:STORED_STEP_COUNT], 0.95), gradients)
    assert_close(converted.mu["up"], averages["up"] | {"bias": converted.mu["up"]["bias"]}, 1e-3)
    scale = (1 - 0.9**6) / (1 - 0.95**6) if name == "misread_muon" else 1
    actual, expected = (x["layers"]["depthwise"]["kernel"] for x in (converted.mu, averages))
    assert_close(actual, scale * expected, atol=1e-5)


def test_other_objects_load_and_keep_their_repr():
    """A checkpoint identifies a swept optimizer by its repr."""
    for name, expected in build_objects().items():
        pickled, stored_repr = read_fixture("0_2_0_objects")[name]
        actual = pickle.loads(pickled)
        assert type(actual) is type(expected), name
        assert format_repr(actual) == stored_repr, name
        if isinstance(expected, gt.Transformation):
            assert actual == expected, name


def test_an_old_module_path_resolves_before_the_package_is_imported():
    script = r"import pickle; pickle.loads(b'cgradtransforms.core.driver\nDriver\n.')"
    subprocess.run([sys.executable, "-c", script], check=True)
