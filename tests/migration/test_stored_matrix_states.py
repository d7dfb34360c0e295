"""States of Muon and SOAP that each release stored after 25 steps. Never rewrite the files."""

from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import pytest
from flax.traverse_util import unflatten_dict
from numpy.testing import assert_allclose
from soap_reference import run_documented_soap

import gradtransforms as gt

STORED_STEP_COUNT = 25
MUON, SOAP = gt.muon(1.0), gt.soap(1.0, b1=0.9, nesterov=False)


def load_arrays(release, name):
    """Return the arrays under a name, by their paths, in the order of `jax.tree.leaves`."""
    file = np.load(Path(__file__).with_name(f"matrix_states_{release}.npz"))
    return {key.removeprefix(f"{name}/"): file[key] for key in file if key.startswith(f"{name}/")}


GRADIENTS = unflatten_dict(load_arrays("0_1_0", "gradients"), sep="/")
PARAMS = jax.tree.map(lambda g: g[0], GRADIENTS)


@jax.jit
def compute_later_updates(tx, state):
    rest = jax.tree.map(lambda g: g[STORED_STEP_COUNT:], GRADIENTS)
    return jax.lax.scan(lambda state, g: tx.update(g, state)[::-1], state, rest)[1]


def load_state(release, name, tx):
    arrays = load_arrays(release, name)
    state = gt.convert_state(unflatten_dict(arrays, sep="/"), tx, PARAMS)
    if release == "0_1_0":
        from_list = gt.convert_state(list(arrays.values()), tx, PARAMS)
        jax.tree.map(np.testing.assert_array_equal, from_list, state)
    else:  # the layout is the current one, so conversion changes nothing
        jax.tree.map(np.testing.assert_array_equal, jax.tree.leaves(state), list(arrays.values()))
    assert state.count == STORED_STEP_COUNT
    return state


def compute_average(gradients, beta):
    return np.tensordot(
        (1 - beta) * beta ** np.arange(STORED_STEP_COUNT)[::-1], gradients[:STORED_STEP_COUNT], 1
    )


def compute_rms(x):
    return np.sqrt(np.mean(np.square(x)))


@pytest.mark.parametrize("release", ["0_1_0", "0_2_0"])
def test_muon_continues(release):
    state = load_state(release, "muon", MUON)
    assert_allclose(
        state.mu["layers"]["value"], compute_average(GRADIENTS["layers"]["value"], 0.95), 1e-4
    )
    assert_allclose(
        state.nu["dense"]["bias"], compute_average(GRADIENTS["dense"]["bias"] ** 2, 0.999), 1e-4
    )
    # 0.1.0 kept no second moment for these. On noise, Adam's steps with Nesterov's momentum
    # have a root mean square of about 0.27.
    steps = compute_later_updates(MUON, state)
    assert all(0.1 < compute_rms(x) < 0.4 for x in (steps["embedding"], steps["layers"]["scale"]))


def test_muon_keeps_all_its_state_under_the_old_routing():
    def route_by_rank(params):
        def route_leaf(x):
            return gt.MatrixAxes() if x.ndim == 2 or sum(n > 1 for n in x.shape) > 1 else False

        return jax.tree.map(route_leaf, params)

    state = load_state("0_1_0", "muon", gt.muon(1.0, matrices=route_by_rank))
    assert_allclose(state.mu["embedding"], compute_average(GRADIENTS["embedding"], 0.95), 1e-4)
    assert state.nu["embedding"] is None


@pytest.mark.parametrize("release", ["0_1_0", "0_2_0"])
def test_soap_continues(release):
    state = load_state(release, "soap", SOAP)
    steps = compute_later_updates(SOAP, state)
    hyperparams = {"nesterov": False, "shampoo_beta": 0.95, "precondition_frequency": 20}
    expected = list(
        run_documented_soap(GRADIENTS["embedding"], (0, 1), 0.9, 0.95, 1e-8, **hyperparams)
    )
    assert_allclose(steps["embedding"], expected[STORED_STEP_COUNT:], atol=2e-3)
    assert all(0.1 < compute_rms(x) < 0.5 for x in jax.tree.leaves(steps))

    # Whichever bases were dropped, the momentum is the same in the parameter's coordinates.
    assert_allclose(
        state.mu["dense"]["bias"], compute_average(GRADIENTS["dense"]["bias"], 0.9), atol=1e-5
    )
    for module, name in ("layers", "value"), ("conv", "kernel"):
        left, right = state.basis[module][name]
        shape = (*left.shape[:-1], -1)
        actual = left @ state.mu[module][name].reshape(shape) @ right.mT
        assert_allclose(
            actual, compute_average(GRADIENTS[module][name], 0.9).reshape(shape), atol=1e-5
        )


def test_soap_opens_into_partitioned_parameters():
    boxed = jax.tree.map(lambda x: nn.Partitioned(x, (None,) * x.ndim), PARAMS)
    actual = gt.convert_state(list(load_arrays("0_1_0", "soap").values()), SOAP, boxed)
    jax.tree.map(assert_allclose, nn.unbox(actual), load_state("0_1_0", "soap", SOAP))


def test_old_soap_state_is_rejected_by_name():
    arrays = list(load_arrays("0_1_0", "soap").values())
    with pytest.raises(ValueError, match="conv/kernel.*max_precondition_size=3"):
        gt.convert_state(arrays, gt.soap(1.0, max_precondition_size=3), PARAMS)
