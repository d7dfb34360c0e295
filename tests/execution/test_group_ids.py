"""Listed validation batches are not joined if that could merge groups with batch-local IDs."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import regression
from regression import DATA, X, Y

import gradtransforms as gt

IDS = np.arange(50, dtype=np.int32) % 5
MASK = np.float32(np.arange(50) % 3 > 0)
WEIGHTS = regression.run_numpy_sgd(0.1, 0, 2)[1]


def split_batches(ids):
    return [{"x": X[i], "y": Y[i], "id": ids[i], "mask": MASK[i]} for i in np.s_[:30, 30:]]


def run_sweep(evaluate, validation):
    task = gt.Task(regression.init, regression.loss, DATA, evaluate, validation=validation)
    return gt.sweep(task, gt.sgd(0.1), steps=2, maximize=False)


def sum_segments(errors, ids):
    return jax.ops.segment_sum(errors, ids, 5)


def sum_groups_in_python(errors, ids):
    return jnp.array([jnp.sum(errors * (ids == group)) for group in range(5)])


def make_pooled_loss(pool):
    return lambda w, batch: jnp.mean(pool(batch["x"] @ w - batch["y"], batch["id"]) ** 2)


@pytest.mark.parametrize(
    "pool",
    [
        sum_segments,
        lambda errors, ids: jax.ops.segment_max(errors, ids, 5),
        lambda errors, ids: jax.ops.segment_sum(errors, ids, len(ids)),
        lambda errors, ids: jax.nn.one_hot(ids, 5).T @ errors,
        lambda errors, ids: errors @ jnp.eye(5)[ids],
        lambda errors, ids: jnp.where(ids[:, None] == jnp.arange(5), errors[:, None], 0).sum(0),
        lambda errors, ids: (ids[:, None] == ids) @ errors,
        lambda errors, ids: jax.lax.map(lambda x: sum_segments(x * errors, ids), jnp.ones(2)),
        sum_groups_in_python,
        lambda errors, ids: jnp.array([jnp.where(ids != g, 0, errors).sum() for g in range(5)]),
        lambda errors, ids: jnp.stack([ids == g for g in jnp.arange(5)]) @ errors,
        lambda errors, ids: jax.lax.map(lambda g: errors @ (ids == g), jnp.arange(5)),
    ],
)
def test_pooling_by_ids_that_recur_across_batches_asks_for_aggregate(pool):
    with pytest.raises(ValueError, match=r"batch\['id'\].*gt\.minibatches.*aggregate="):
        run_sweep(make_pooled_loss(pool), split_batches(IDS))


@pytest.mark.parametrize(
    "pool", [lambda errors, ids: sum_segments(errors, ids.astype(int)), sum_groups_in_python]
)
def test_pooling_by_float_ids_asks_for_aggregate(pool):
    with pytest.raises(ValueError, match=r"batch\['id'\].*aggregate="):
        run_sweep(make_pooled_loss(pool), split_batches(np.float32(IDS)))


@pytest.mark.parametrize("is_declared", [False, True])
def test_pooling_by_global_ids_has_the_whole_sets_value(is_declared):
    ids = IDS if is_declared else np.sort(IDS)
    declared = gt.minibatches({"x": X, "y": Y, "id": ids}, 30)
    validation = declared if is_declared else split_batches(ids)
    expected = np.mean(np.bincount(ids, X @ WEIGHTS - Y) ** 2)
    assert run_sweep(make_pooled_loss(sum_segments), validation).score == pytest.approx(
        [expected], rel=1e-4
    )


def test_a_column_of_a_float_matrix_holds_ids():
    def evaluate(weights, table):
        return jnp.mean(
            sum_groups_in_python(table[:, :3] @ weights - table[:, 3], table[:, 5]) ** 2
        )

    def split_table(ids):
        return np.split(np.float32(np.c_[X, Y, MASK, ids]), [30])

    with pytest.raises(ValueError, match=r"batch\[\.\.\., 5\].*aggregate="):
        run_sweep(evaluate, split_table(IDS))
    expected = np.mean(np.bincount(np.sort(IDS), X @ WEIGHTS - Y) ** 2)
    assert run_sweep(evaluate, split_table(np.sort(IDS))).score == pytest.approx([expected], 1e-4)


def test_padding_masks_counts_and_bins_are_joined():
    def compute_metrics(weights, batch, numpy=jnp):
        errors, labels = (batch["x"] @ weights - batch["y"]) ** 2, batch["id"]
        counts = [numpy.sum(batch["mask"] * (labels == c) * (errors < 1)) for c in range(5)]
        return {
            "loss": numpy.sum(errors * (labels != 0)) / numpy.sum(labels != 0),
            "largest": numpy.where(labels == 0, 0, errors).max(),
            "unpadded": numpy.sum(errors * ~((labels == 0) | (labels == 4))),
            "counts": numpy.array(counts).max(),
            "bins": (errors @ numpy.eye(9)[abs(batch["y"]).astype(int)]).max(),
        }

    expected = compute_metrics(WEIGHTS, {"x": X, "y": Y, "id": IDS, "mask": MASK}, np)
    metrics = run_sweep(lambda w, x: compute_metrics(w, x), split_batches(np.float32(IDS))).metrics
    assert {name: x.item() for name, x in metrics.items()} == pytest.approx(expected, rel=1e-4)


def test_counts_and_losses_by_label_are_joined():
    def evaluate(weights, batch):
        logits, labels = jnp.outer(batch["x"] @ weights, jnp.arange(5.0) - 2), batch["id"]
        one_hot, predictions = jax.nn.one_hot(labels, 5), logits.argmax(1)
        return {
            "loss": -jnp.einsum("nc,nc->", one_hot, jax.nn.log_softmax(logits)),
            "mean": optax.softmax_cross_entropy(logits, one_hot).mean(),
            "others": logits.at[jnp.arange(len(labels)), labels].add(-logits[:, 0]).max(1).sum(),
            "confusion": jnp.trace(one_hot.T @ jax.nn.one_hot(predictions, 5)),
            "masked": jnp.zeros((5, 5)).at[labels, predictions].add(batch["mask"]).trace(),
        }

    logits, one_hot = np.outer(X @ WEIGHTS, np.arange(5) - 2), np.eye(5)[IDS]
    losses = np.log(np.exp(logits).sum(1)) - (one_hot * logits).sum(1)
    is_correct = logits.argmax(1) == IDS
    expected = {
        "loss": losses.sum(),
        "mean": losses.mean(),
        "others": (logits - one_hot * logits[:, :1]).max(1).sum(),
        "confusion": is_correct.sum(),
        "masked": MASK @ is_correct,
    }
    metrics = run_sweep(evaluate, split_batches(IDS)).metrics
    assert {name: x.item() for name, x in metrics.items()} == pytest.approx(expected, rel=1e-4)
