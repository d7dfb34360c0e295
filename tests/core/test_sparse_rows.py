"""`SparseRows` as a value, and adding it to a table."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradtransforms as gt

APPLIERS = [gt.apply_updates, optax.apply_updates]


@pytest.mark.parametrize("convert", [list, np.array, jnp.array])
def test_repeats_add_up_and_padding_is_ignored(convert):
    indices, values = [2, -1, 0, 2, 3, -3], [1.0, np.nan, 5.0, 2.0, np.inf, 7.0]
    assert gt.SparseRows(convert(indices), convert(values)).to_dense(3).tolist() == [5, 0, 3]


@pytest.mark.parametrize(
    "dtype, outside",
    [
        (np.int8, -128),
        (np.uint8, 255),
        (np.uint32, 2**32 - 1),
        (np.int64, 2**32 + 2),
        (np.int64, -(2**32) + 2),
        (np.uint64, 2**63 + 2),
    ],
)
def test_no_index_wraps_onto_a_valid_row(dtype, outside):
    rows = gt.SparseRows(np.array([1, outside], dtype), [4.0, 9.0])
    assert rows.to_dense(3).tolist() == [0, 4, 0]


def test_a_traced_64_bit_index_does_not_wrap():
    with jax.enable_x64():
        densify = jax.jit(lambda i: gt.SparseRows(i, jnp.ones(2)).to_dense(3))
        assert densify(jnp.array([1, 2**32 + 2])).tolist() == [0, 1, 0]


def test_indices_may_have_any_shape():
    assert gt.SparseRows(1, [3.0, 4.0]).to_dense(2).tolist() == [[0, 0], [3, 4]]
    assert gt.SparseRows([[0, 1], [1, 1]], np.ones((2, 2))).to_dense(2).tolist() == [1, 3]
    assert gt.SparseRows([], np.zeros((0, 1))).to_dense(2).tolist() == [[0], [0]]


def test_merged_rows_are_distinct_and_make_the_same_table():
    merged = gt.SparseRows([2, 0, 2, 3, -1], [1.0, 5.0, 2.0, np.nan, np.nan]).merged(3)
    assert merged.indices[:2].tolist() == [0, 2]
    assert (merged.indices[2:] >= 3).all()
    assert merged.values.tolist() == [5, 3, 0, 0, 0]


def test_it_survives_jit_and_pickle():
    rows = pickle.loads(pickle.dumps(jax.jit(lambda x: x)(gt.SparseRows([3, -1], [1.0, 2.0]))))
    assert (rows.indices.tolist(), rows.values.tolist()) == ([3, -1], [1, 2])
    assert "indices=Array([ 3, -1]" in repr(rows)


@pytest.mark.parametrize("apply", APPLIERS)
@pytest.mark.parametrize("convert", [np.array, jnp.array])
def test_sparse_and_dense_updates_are_added(apply, convert):
    params = {"table": convert([1.0, 2.0, 3.0]), "bias": convert(1.0)}
    new = apply(params, {"table": gt.SparseRows([2, 2, -1, 3], np.ones(4)), "bias": 2.0})
    assert (new["table"].tolist(), new["bias"]) == ([1, 2, 5], 3)


@pytest.mark.parametrize("apply", APPLIERS)
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_a_16_bit_table_is_rounded_once(apply, dtype):
    spacing = float(jnp.finfo(dtype).eps)
    rows = gt.SparseRows([0] * 8 + [-1, 2], jnp.full(10, spacing / 4, dtype))
    new = jax.jit(apply)(jnp.ones(2, dtype), rows)
    assert (new.dtype, new.tolist()) == (dtype, [1 + 2 * spacing, 1])


@pytest.mark.parametrize("indices", [[0.0], [True], jnp.zeros(1), ["0"]])
def test_indices_must_be_integers(indices):
    with pytest.raises(TypeError, match="integer indices"):
        gt.SparseRows(indices, [1.0])


@pytest.mark.parametrize("shape", [(), (3,), (1, 2)])
def test_each_index_needs_a_row(shape):
    with pytest.raises(ValueError, match="one row of values for each index"):
        gt.SparseRows([0, 1], np.ones(shape))


@pytest.mark.parametrize("shape", [(), (3,), (3, 2), (3, 1, 1)])
def test_rows_never_broadcast(shape):
    params, rows = {"w": jnp.zeros(shape)}, {"w": gt.SparseRows([0], [[1.0]])}
    with pytest.raises(AssertionError, match=r"\['w'\]"):
        gt.apply_updates(params, rows)
    with pytest.raises(AssertionError, match=r"\['w'\]"):
        gt.adagrad(0.1).update(rows, gt.adagrad(0.1).init(params))
    with pytest.raises(ValueError, match="do not fit"):
        optax.apply_updates(params, rows)


@pytest.mark.parametrize("apply", APPLIERS)
@pytest.mark.parametrize("dtype, value", [(jnp.int32, 0.5), (jnp.float32, 1j)])
def test_a_table_that_cannot_hold_the_values_is_rejected(apply, dtype, value):
    with pytest.raises(TypeError, match="int32|complex"):
        apply(jnp.zeros(2, dtype), gt.SparseRows([0], [value]))
