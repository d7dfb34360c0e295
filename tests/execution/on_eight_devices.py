"""Sweeps on a mesh. `test_meshes.py` runs these in a process that has eight devices."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import regression
import sharded
from flax import linen
from sharded import create_mesh

import gradtransforms as gt
from gradtransforms.execution.evaluation import planning


@functools.cache
def on_one_device(**options):
    with jax.default_device(jax.devices()[0]):
        return sharded.run_sweep(**options)


def shard(x):
    return x.addressable_shards[0].data.shape


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_a_model_and_its_data_keep_their_sharding(kind):
    options = {"optimizer": optax.adam, "streamed": kind == "Explicit"}
    result = sharded.run_sweep(create_mesh(kind, data=2, model=4), **options)
    regression.assert_same_result(result, on_one_device(**options), rtol=2e-3)
    for run in result.best, result.run(0):
        assert shard(run.params["hidden"]) == shard(run.opt_state[0].nu["hidden"]) == (8, 4)


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_four_trials_of_a_two_way_model_fill_eight_devices(kind):
    shapes = set()

    def watch(*_):
        shapes.update(shard(x) for x in jax.live_arrays() if x.shape == (4, 8, 16))

    result = sharded.run_sweep(
        create_mesh(kind, trials=4, model=2), trial_axis="trials", callback=watch
    )
    regression.assert_same_result(result, on_one_device(), rtol=2e-3)
    assert (1, 8, 8) in shapes and shard(result.best.params["hidden"]) == (8, 8)


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.parametrize("trial_axis", ["trials", None])
def test_a_pack_of_several_seeds_trains_as_on_one_device(kind, trial_axis, set_batch_config):
    expected = on_one_device(seeds=3)
    if trial_axis is None:
        set_batch_config(9, True)  # a width that no axis of the mesh divides
    result = sharded.run_sweep(create_mesh(kind, trials=4, model=2), trial_axis=trial_axis, seeds=3)
    regression.assert_same_result(result, expected, rtol=2e-3)


def test_a_frozen_table_and_a_model_split_by_rows_train_with_several_seeds():
    tokens = np.arange(64) % 4

    def scores(place, **options):
        def loss(w, batch):
            return jnp.mean(((jnp.asarray(sharded.BACKBONE)[batch] * w).sum(1) - 1) ** 2)

        task = gt.Task(
            lambda key: place(jax.random.normal(key, (8,))), loss, gt.minibatches(tokens, 6)
        )
        return gt.sweep(task, gt.adam, sharded.RATES, steps=8, seeds=3, **options).seed_scores

    expected = scores(lambda w: w)
    for trial_axis in "trials", None:
        with jax.set_mesh(create_mesh("Explicit", trials=2, model=4)):
            actual = scores(lambda w: jax.device_put(w, jax.P("model")), trial_axis=trial_axis)
        np.testing.assert_allclose(actual, expected, rtol=1e-4)


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.parametrize("manual_axes", [set(), {"data"}])
@pytest.mark.parametrize(("trial_count", "is_task"), [(1, True), (16, True), (16, False)])
def test_a_loss_calls_shard_map_and_reads_a_ref_with_a_trial_axis(
    kind, manual_axes, trial_count, is_task
):
    rows, rates = (regression.X, regression.Y), np.linspace(0.1, 0.01, trial_count)

    @jax.jit
    @jax.shard_map(in_specs=(jax.P(), jax.P("data")), out_specs=jax.P(), axis_names=manual_axes)
    def average_losses(weights, batch):
        return jax.lax.pmean(regression.loss(weights, batch), "data")

    def compute_loss(weights, batch=None):
        batch = jax.device_put(rows, jax.P("data"))
        return jax.lax.map(lambda x: average_losses(x, batch), weights[None])[0] * scale[...]

    def take_step(weights, batch, learning_rate):
        return weights - learning_rate * jax.grad(compute_loss)(weights), {}

    definition = [gt.Task(regression.init, compute_loss, None, compute_loss), gt.sgd]
    if not is_task:
        definition = [gt.Algorithm(regression.init, take_step, None, compute_loss)]
    with jax.set_mesh(create_mesh(kind, trials=4, data=2)):
        scale = jax.new_ref(jnp.ones(()))
        trials = {"learning_rate": rates}
        result = gt.sweep(*definition, trials=trials, steps=4, trial_axis="trials")
    expected = [regression.run_numpy_sgd(rate, 0, 4, [rows] * 4)[2] for rate in rates]
    np.testing.assert_allclose(result.score, expected, rtol=1e-4)


def test_a_checkpoint_reopens_on_another_mesh_and_on_none(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        stop = regression.interrupt_after(4)
        sharded.run_sweep(create_mesh(data=4, model=2), checkpoint=tmp_path, callback=stop)
    result = sharded.run_sweep(create_mesh("Explicit", data=2, model=4), checkpoint=tmp_path)
    assert shard(result.best.params["hidden"]) == (8, 4)
    for actual in result, gt.load(tmp_path):
        regression.assert_same_result(actual, on_one_device(), rtol=2e-3)


def test_a_model_that_is_not_sharded_trains_under_a_mesh():
    with jax.set_mesh(create_mesh("Explicit", x=8)):
        best = gt.sweep(regression.create_task(), gt.sgd(0.1), steps=9).best
    np.testing.assert_allclose(best.params, regression.run_numpy_sgd(0.1, 0, 9)[1], rtol=1e-4)


def test_flax_partition_names_shard_the_model_in_tune():
    start = linen.with_partitioning(linen.initializers.lecun_normal(), (None, "model"))
    model = linen.Sequential([linen.Dense(16, kernel_init=start), jnp.tanh, linen.Dense(1)])

    def loss(params, batch):
        return jnp.mean((model.apply(params, batch[0])[:, 0] - batch[1]) ** 2)

    data = gt.minibatches((sharded.X, sharded.Y), 16)
    task = gt.Task(lambda key: model.init(key, sharded.X), loss, data)
    with jax.set_mesh(create_mesh(data=4, model=2)):
        best = gt.tune(task, steps=16, optimizers=[gt.adamw]).best
    assert shard(best.params["params"]["layers_0"]["kernel"].value) == (4, 8)
    alone = gt.sweep(task, best.tx, steps=best.step).best
    assert best.score == pytest.approx(alone.score, rel=1e-2)


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_a_classifier_is_validated_in_chunks_and_selected_as_on_one_device(kind, monkeypatch):
    monkeypatch.setattr(planning, "JOINED_BYTES", 0)

    def compute_loss(weights, batch):
        return optax.sigmoid_binary_cross_entropy(batch[0] @ weights, batch[1]).mean()

    def tune_classifier(put_rows, **options):
        arrays = put_rows(sharded.X), put_rows(np.float32(sharded.Y > 0))
        validation = gt.minibatches(arrays, 24)
        task = gt.Task(lambda key: jnp.zeros(4), compute_loss, validation, validation=validation)
        return gt.tune(task, steps=4, optimizers=[gt.sgd], **options)

    expected = tune_classifier(np.asarray)
    with jax.set_mesh(create_mesh(kind, trials=2, data=4)):
        actual = tune_classifier(lambda x: jax.device_put(x, jax.P("data")), trial_axis="trials")
    assert "selection score" in actual.metrics
    assert actual.best.score == pytest.approx(expected.best.score, rel=1e-3)
