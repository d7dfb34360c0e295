"""`sparse_value_and_grad` against `jax.value_and_grad`."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import gradtransforms as gt

TABLE = np.float32(np.random.default_rng(0).normal(size=(6, 3)))
INDICES = np.int32([[1, 4], [1, -1]])
READS = {
    "index": lambda t, i: t[i],
    "twice": lambda t, i: t[i] * t[i[::-1]],
    "static-row": lambda t, i: t[2] * t[-1],
    "traced-row": lambda t, i: t[i[0, 0]],
    "slice": lambda t, i: t[1:5:2] + t[:2],
    "window": lambda t, i: jax.lax.dynamic_slice_in_dim(t, i[0, 0], 2),
    "take": lambda t, i: jnp.take(t, i, axis=0, fill_value=0),
    "take-clipped": lambda t, i: jnp.take(t, i, axis=0, mode="clip"),
    "inner-vmap": lambda t, i: jax.vmap(jax.vmap(lambda k: t[k]))(i),
    "inner-jit": lambda t, i: jax.nn.relu(jax.jit(lambda t: t[i])(t)),
    "copied": lambda t, i: jnp.array(t)[i],
    "stopped": lambda t, i: t[i] * jax.lax.stop_gradient(t).sum(),
    "small-indices": lambda t, i: t[i.astype(jnp.int8)],
    "unused": lambda t, i: jnp.ones(2),
}


def compute_weighted_loss(rows):
    """Return a loss that weights every entry differently."""
    return jnp.sum(jnp.sin(rows.ravel() + jnp.arange(rows.size, dtype=rows.dtype)))


def assert_matches(sparse, dense):
    def assert_leaf_matches(expected, actual):
        if isinstance(actual, gt.SparseRows):
            actual = actual.to_dense(len(expected))
        assert actual.dtype == expected.dtype
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6)

    jax.tree.map(assert_leaf_matches, dense, sparse)


def make_comparison(loss, tables=True):
    sparse, dense = gt.sparse_value_and_grad(loss, tables), jax.value_and_grad(loss)
    return lambda *args: (sparse(*args), dense(*args))


@pytest.mark.parametrize("name", READS)
def test_every_way_to_read_rows(name):
    compare = jax.jit(
        make_comparison(lambda table, indices: compute_weighted_loss(READS[name](table, indices)))
    )

    @given(arrays(np.int32, (2, 2), elements=st.integers(-8, 8), fill=st.nothing()))
    def check_indices(indices):
        sparse, dense = compare(TABLE, indices)
        assert isinstance(sparse[1], gt.SparseRows)
        assert_matches(sparse, dense)

    check_indices()


@pytest.mark.parametrize("shape", [(6,), (6, 1), (6, 2, 3)])
def test_tables_of_any_rank(shape):
    def compute_loss(table):
        return compute_weighted_loss(table[INDICES]) + compute_weighted_loss(
            jax.vmap(lambda k: table[k])(INDICES[0])
        )

    assert_matches(*jax.jit(make_comparison(compute_loss))(np.resize(TABLE, shape)))


def test_a_cast_table_gets_a_gradient_of_its_own_dtype():
    def compute_loss(table):
        return table.astype(jnp.bfloat16)[INDICES].astype(jnp.float32).sum()

    assert_matches(*jax.jit(make_comparison(compute_loss))(TABLE))


@pytest.mark.parametrize(
    "tables",
    [
        {"tables": True, "head": False, "absent": False},
        lambda params: jax.tree.map(lambda x: x.ndim == 2, params),
    ],
)
def test_dense_leaves_beside_several_tables(tables):
    def compute_loss(params):
        users, items = params["tables"]
        return compute_weighted_loss((users[INDICES] * items[INDICES.T]) @ params["head"])

    params = {"tables": (TABLE, 2 * TABLE), "head": TABLE[0], "absent": None}
    sparse, dense = jax.jit(make_comparison(compute_loss, tables))(params)
    assert all(isinstance(rows, gt.SparseRows) for rows in sparse[1]["tables"])
    assert isinstance(sparse[1]["head"], jax.Array)
    assert_matches(sparse, dense)


def test_an_eager_call_with_aux_keywords_and_leaves_that_are_not_tables():
    def compute_loss(params, *, scale):
        rows = params["table"][params["words"]]
        return scale * rows.sum() + params["bias"], {"rows": rows}

    params = {"table": np.float32([1, 2, 3]), "words": np.int32([2, 2]), "bias": 1.0}
    (value, aux), grads = gt.sparse_value_and_grad(compute_loss, has_aux=True)(params, scale=2)
    assert (value, aux["rows"].tolist(), grads["bias"]) == (13, [3, 3], 1)
    assert grads["table"].to_dense(3).tolist() == [0, 0, 4]
    assert grads["words"].dtype == jax.dtypes.float0


def test_under_vmap_each_member_has_its_own_rows():
    def compute_difference(table, indices):
        (_, sparse), (_, dense) = make_comparison(lambda t: compute_weighted_loss(t[indices]))(
            table
        )
        return sparse.to_dense(len(table)) - dense

    differences = jax.jit(jax.vmap(compute_difference))(np.stack([TABLE, -TABLE]), INDICES)
    np.testing.assert_allclose(differences, 0, atol=1e-6)


def test_the_gradient_can_be_differentiated():
    gradient = gt.sparse_value_and_grad(lambda table: jnp.sum(table[jnp.array([1, 1])] ** 3))
    curvature = jax.jit(jax.grad(lambda table: gradient(table)[1].values.sum()))
    assert curvature(jnp.array([5.0, 2.0])).tolist() == [0, 2 * 6 * 2]


def test_a_flax_linen_embedding():
    embed = linen.Embed(6, 3)
    compare = jax.jit(
        make_comparison(lambda params: compute_weighted_loss(embed.apply(params, INDICES)))
    )
    assert_matches(*compare({"params": {"embedding": TABLE}}))


def test_a_flax_nnx_embedding():
    model = nnx.Embed(6, 3, embedding_init=lambda *_: jnp.array(TABLE), rngs=nnx.Rngs(0))
    graph, params = nnx.split(model)
    assert_matches(
        *jax.jit(make_comparison(lambda p: compute_weighted_loss(nnx.merge(graph, p)(INDICES))))(
            params
        )
    )


def test_an_equinox_embedding():
    model = eqx.nn.Embedding(weight=jnp.array(TABLE))
    assert_matches(
        *jax.jit(make_comparison(lambda model: compute_weighted_loss(jax.vmap(model)(INDICES[0]))))(
            model
        )
    )


@pytest.mark.parametrize(
    "use",
    [
        lambda t: t**2,
        lambda t: t @ t[0],
        lambda t: t[:, 0],
        lambda t: t[INDICES, 0],
        lambda t: jnp.take(t, INDICES, axis=1),
        lambda t: jax.vmap(lambda row, k: row[k])(t, jnp.zeros(6, int)),
        lambda t: jax.lax.map(lambda k: t[k], INDICES),
    ],
)
def test_any_other_use_of_a_table_is_rejected_by_name(use):
    gradient = gt.sparse_value_and_grad(lambda params: use(params["words"]).sum())
    with pytest.raises(TypeError, match=r"\['words'\] can only be read by whole rows"):
        gradient({"words": TABLE})


def test_a_malformed_call_says_what_is_wrong():
    with pytest.raises(ValueError, match="tables does not match"):
        gt.sparse_value_and_grad(lambda p: p["a"][0, 0], {"b": True})({"a": TABLE})
    with pytest.raises(TypeError, match="must return a pair"):
        gt.sparse_value_and_grad(lambda t: t[0].sum(), has_aux=True)(TABLE)
    with pytest.raises(TypeError, match="scalar"):
        gt.sparse_value_and_grad(lambda t: t[0])(TABLE)
