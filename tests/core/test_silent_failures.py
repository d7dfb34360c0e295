"""Uses that must give the right result or an error, although a wrong result would look normal."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from optimizer_catalog import apply_step, assert_close

import gradtransforms as gt


@pytest.mark.parametrize("transform", [lambda function: function, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("absent", [None, np.zeros(2, jax.dtypes.float0)], ids=["None", "float0"])
def test_a_frozen_leaf_stays_frozen_along_a_chain(absent, transform):
    last = gt.sgd(0.1, 0.9, weight_decay=0.5)
    tx = optax.chain(gt.scale_by_adam(), gt.clip_by_global_norm(9.0), gt.trace(0.5), last)
    params = grads = {"frozen": jnp.ones(2), "trained": jnp.ones(2)}
    step = transform(lambda params, state, grads: apply_step(tx, params, state, grads))
    params, state = step(params, tx.init(params), grads)
    later, _ = step(params, state, grads | {"frozen": absent})
    assert_close(later, {"frozen": 0.85, "trained": 0.85 - 0.1 * (0.9 + 1.5 + 0.5 * 0.85)})


def test_a_frozen_leaf_passes_through_optax_links_as_zeros():
    tx = optax.chain(gt.trace(0.5), optax.clip_by_global_norm(1.0), optax.scale(-1.0))
    params = {"frozen": jnp.ones(2), "trained": jnp.ones(4)}
    actual, _ = apply_step(tx, params, tx.init(params), params | {"frozen": None})
    assert_close(actual, {"frozen": 1, "trained": 0.5})


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_a_16_bit_parameter_needs_params(dtype):
    tx, params = gt.adam(1e-3), {"half": jnp.ones(2, dtype), "single": jnp.ones(2)}
    with pytest.raises(ValueError, match=r"\['half'\].*update\(grads, state, params\)"):
        tx.update(params, tx.init(params))
    updates, _ = tx.update(params | {"half": None}, tx.init(params))
    assert_close(updates["single"], -1e-3)


class ScaledByName(gt.Rule):
    factor: float
    index: int

    def for_leaves(self, params):
        def choose_rule(path, _):
            is_bias = "bias" in jax.tree_util.keystr(path[self.index :][:1] if self.index else path)
            return ScaledByName(2.0, self.index) if is_bias else self

        return jax.tree.map_with_path(choose_rule, params)

    def update(self, g, t):
        return self.factor * g, ()


@pytest.mark.parametrize("index", [-1, -2])
def test_a_choice_that_depends_on_nnx_variables_is_an_error(index):
    model = nnx.Dict(layer=nnx.Linear(2, 2, rngs=nnx.Rngs(0)))
    with pytest.raises(ValueError, match=r"\['bias'\].*\.value"):
        nnx.Optimizer(model, gt.optimizer(ScaledByName(1.0, index), 1.0), wrt=nnx.Param)


def test_a_choice_that_ignores_nnx_variables_is_applied():
    model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, gt.optimizer(ScaledByName(1.0, 0), 1.0), wrt=nnx.Param)
    optimizer.update(model, jax.tree.map(jnp.ones_like, nnx.state(model)))
    assert_close(model.bias[...], -2)


class Quadratic(eqx.Module):
    weight: jax.Array
    curvature: float

    def __call__(self):
        return self.curvature * jnp.sum(self.weight**2) / 2


def test_smoothness_fixes_the_python_floats_of_a_nested_module():
    params = {"model": Quadratic(jnp.full(2, 5.0), 3.0), "offset": 1.0}
    for coefficient, expected in (1, 3), (4, 8):

        def compute_loss(params, coefficient=coefficient):
            return params["model"]() + coefficient * params["offset"] ** 2

        assert_close(gt.smoothness(compute_loss, params, gt.norms.L2()), expected, 1e-4)
