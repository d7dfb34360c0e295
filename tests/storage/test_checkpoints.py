import collections
import dataclasses
import functools
import itertools
import json
import pickle
import shutil
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import regression
from regression import X, Y, interrupt_after

import gradtransforms as gt
from gradtransforms.data import streams

RATES = {"learning_rate": [0.01, 0.03, 0.1, 0.2, 90.0]}


def run_sweep(directory=None, task=None, optimizer=gt.sgd, trials=RATES, **options):
    options = {"steps": 64, "seeds": 2, "eval_every": 16} | options
    return gt.sweep(
        task or regression.create_task(), optimizer, trials, checkpoint=directory, **options
    )


@pytest.fixture(scope="module")
def finished_sweep(tmp_path_factory):
    directory = tmp_path_factory.mktemp("finished")
    return directory, run_sweep(directory)


@pytest.mark.parametrize("options", [{}, {"prune": True}, {"prune": True, "patience": 2}])
@pytest.mark.parametrize("streamed", [False, True])
def test_resuming_repeatedly_gives_the_same_result(options, streamed, tmp_path, free_memory):
    def try_sweep(directory, callback=None):
        task = regression.create_task(regression.iter_batches(160)) if streamed else None
        return run_sweep(directory, task, gt.adam, steps=160, callback=callback, **options)

    expected = try_sweep(None)
    for memory, evaluations in (1, 3), (10**9, 12), (900, 9):
        free_memory(memory)
        with pytest.raises(KeyboardInterrupt):
            try_sweep(tmp_path, interrupt_after(evaluations))
    with pytest.raises(ValueError, match="unfinished"):
        gt.load(tmp_path)
    regression.assert_same_result(try_sweep(tmp_path), expected, rtol=1e-4)


def test_a_failing_callback_loses_no_work_and_no_evaluation(tmp_path):
    (task, steps), callback_calls = regression.add_step_counter(regression.create_task()), []

    def callback(trial, seed, step, metrics):
        if len(callback_calls) == 20 and not (tmp_path / "snapshot.npz").exists():
            raise ConnectionError
        callback_calls.append((trial, seed, step))

    trials = {"learning_rate": [0.01, 0.03, 0.1]}
    with pytest.raises(ConnectionError):
        run_sweep(tmp_path, task, trials=trials, callback=callback)
    steps.clear()
    run_sweep(tmp_path, task, trials=trials, callback=callback)
    assert sorted(callback_calls) == list(itertools.product(range(3), range(2), (16, 32, 48, 64)))
    assert len(steps) <= 4 * 16 + 16  # the remaining steps, and a few to verify the task


def test_resuming_on_a_loader_spools_nothing(tmp_path, monkeypatch):
    task = regression.create_task(list(regression.iter_batches(160)))
    options = {"steps": 160, "prune": True}
    monkeypatch.setattr(streams, "MAX_MEMORY_BYTES", 0)
    expected = run_sweep(None, task, **options)
    monkeypatch.delattr(tempfile, "TemporaryFile")
    with pytest.raises(KeyboardInterrupt):
        run_sweep(tmp_path, task, callback=interrupt_after(25), **options)
    regression.assert_same_result(run_sweep(tmp_path, task, **options), expected)


def test_a_finished_sweep_reopens_as_it_was(finished_sweep):
    directory, result = finished_sweep
    regression.assert_same_result(run_sweep(directory, callback=interrupt_after(1)), result, rtol=0)
    regression.assert_same_result(gt.load(directory), result, rtol=0)
    assert str(gt.load(str(directory))) == str(result)
    regression.assert_same_result(pickle.loads(pickle.dumps(result)), result, rtol=0)


def test_a_saved_result_keeps_its_model(tmp_path):
    Layer = collections.namedtuple("Layer", ["w", "bias"])

    def init(key):
        layer = Layer(jnp.ones(2, jnp.bfloat16), None)
        return {"layers": [layer, (jnp.zeros((0, 2)),)], "by id": {3: 1j}}, {"key": key}

    def loss(params, batch, state):
        return params["layers"][0].w.sum(), state

    trials = gt.grid(learning_rate=0.25, accumulator_dtype=[jnp.float32])
    result = gt.sweep(gt.Task(init, loss), gt.sgd, trials, steps=2)
    result.save(tmp_path / "new" / "result")
    best = gt.load(tmp_path / "new" / "result").best
    assert best.params["layers"][0]["w"].tolist() == [0.5, 0.5]
    assert best.params["layers"][1][0].shape == (0, 2) and best.params["by id"] == {3: 1j}
    assert best.state["key"] == jax.random.key(0)
    assert best.hyperparams == {"learning_rate": 0.25, "accumulator_dtype": "float32"}
    layer = gt.load(tmp_path / "new" / "result", like=init(jax.random.key(1))).best.params[
        "layers"
    ][0]
    assert type(layer) is Layer and layer.w.dtype == jnp.bfloat16 and layer.w[0] == 0.5


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"trials": {"learning_rate": [0.01, 0.03, 0.1, 0.3, 90]}},
            r"1 trials that this lacks, such as sgd with {'learning_rate': 0.2}",
        ),
        ({"seeds": 1}, "seeds was 2 and is now 1"),
        ({"keep": "best"}, "keep was 'last' and is now 'best'"),
        ({"steps": 65}, "steps was 64 and is now 65"),
        ({"optimizer": gt.adam}, "5 trials that this lacks"),
        (
            {"task": regression.create_task(gt.minibatches((regression.X, -regression.Y), 8))},
            "data checksum",
        ),
        (
            {"task": gt.Task(lambda key: jnp.ones(4), lambda w, b: w[0], regression.DATA, jnp.sum)},
            "the init has changed",
        ),
    ],
)
def test_a_different_sweep_is_refused_by_name(finished_sweep, change, message):
    with pytest.raises(ValueError, match=message):
        run_sweep(finished_sweep[0], **change)


def test_other_batches_or_another_optimizer_under_the_same_name_are_refused(tmp_path):
    batches = list(regression.iter_batches(64))
    with pytest.raises(KeyboardInterrupt):
        run_sweep(tmp_path, regression.create_task(batches), callback=interrupt_after(1))
    with pytest.raises(ValueError, match="Batch 5 of data differs"):
        run_sweep(tmp_path, regression.create_task(batches[:5] + batches[6:]))
    (tmp_path / "code.json").unlink()
    with pytest.raises(ValueError, match="optimizer has changed"):
        run_sweep(tmp_path, regression.create_task(batches), {"sgd": gt.adam})


def make_jitted_sweep(targets=Y, late=0.1, scale=1.0, shift=0.0, validation_targets=Y):
    """A sweep with its data inside `jit`, and a rate that changes late."""
    inputs, targets = np.tile(X, (20, 1)), np.tile(targets, 20)
    loss = jax.jit(lambda w, batch: scale * regression.loss(w, (inputs, targets)))
    evaluate = jax.jit(lambda w: regression.loss(w, (X, validation_targets)))
    task = gt.Task(lambda key: regression.init(key) + shift, loss, None, evaluate)

    def optimizer(learning_rate):
        return gt.sgd(lambda count: learning_rate * jnp.where(count < 40, 1, late))

    return functools.partial(run_sweep, task=task, optimizer=optimizer, seeds=1)


@pytest.mark.parametrize("origin", ["checkpoint", "upgraded", "saved"])
def test_any_edit_is_refused_whatever_is_jitted_or_was_upgraded(origin, tmp_path):
    result = make_jitted_sweep()(None if origin == "saved" else tmp_path)
    if origin == "saved":
        result.save(tmp_path)
    if origin != "checkpoint":
        (tmp_path / "code.json").write_text(json.dumps({"installation": ["another"], "code": {}}))
    for edit in (
        {"targets": -Y},
        {"late": 0.2},
        {"scale": 1.01},
        {"shift": 0.1},
        {"validation_targets": Y + 0.1},
    ):
        with pytest.raises(ValueError, match="different sweep.* has changed"):
            make_jitted_sweep(**edit)(tmp_path)
    regression.assert_same_result(make_jitted_sweep()(tmp_path), result, rtol=0)


def test_a_harmless_edit_is_accepted_once_the_code_fingerprint_is_deleted(finished_sweep, tmp_path):
    directory = shutil.copytree(finished_sweep[0], tmp_path / "copy")
    task = dataclasses.replace(regression.create_task(), loss=lambda *x: regression.loss(*x) + 0)
    with pytest.raises(ValueError, match="delete code.json"):
        run_sweep(directory, task)
    (directory / "code.json").unlink()
    regression.assert_same_result(run_sweep(directory, task), finished_sweep[1], rtol=0)


def test_a_directory_has_one_writer(tmp_path):
    errors = []

    def start_second_sweep(*_):
        if not errors:
            errors.append(pytest.raises(RuntimeError, run_sweep, tmp_path))

    regression.assert_same_result(
        run_sweep(tmp_path, callback=start_second_sweep), gt.load(tmp_path), rtol=0
    )
    assert errors[0].match("Another sweep is running")


def test_a_sweep_whose_directory_was_cleared_writes_nothing_over_the_next(tmp_path):
    directory, others = tmp_path / "run", []

    def clear_and_reuse(*_):
        if not others:
            shutil.rmtree(directory)
            others.append(
                run_sweep(directory, trials={"learning_rate": [0.001, 0.002, 0.003, 0.004, 0.005]})
            )

    with pytest.warns(UserWarning, match="was cleared"):
        assert run_sweep(directory, callback=clear_and_reuse).trials["learning_rate"][0] == 0.01
    regression.assert_same_result(gt.load(directory), others[0], rtol=0)


def test_user_files_in_the_directory_are_preserved(tmp_path):
    (tmp_path / ".DS_Store").write_text("")
    with pytest.raises(KeyboardInterrupt):
        run_sweep(tmp_path, callback=interrupt_after(1))
    user_files = [tmp_path / name / "notes.txt" for name in ("0", "20270104", "sharded-plots")]
    for user_file in user_files:
        user_file.parent.mkdir()
        user_file.write_text("mine")
    regression.assert_same_result(run_sweep(tmp_path), gt.load(tmp_path), rtol=0)
    assert [user_file.read_text() for user_file in user_files] == ["mine"] * 3


def test_a_finished_sweep_checks_all_its_batches(tmp_path):
    batches = list(regression.iter_batches(64))
    first = run_sweep(tmp_path, regression.create_task(batches))
    regression.assert_same_result(
        run_sweep(tmp_path, regression.create_task(iter(batches))), first, rtol=0
    )
    with pytest.raises(ValueError, match="Batch 63 of data differs"):
        run_sweep(tmp_path, regression.create_task(batches[:63]))


def test_like_takes_leaves_by_name_and_not_by_index(tmp_path):
    task = gt.Task(lambda key: {"w": 1.0, "b": 2.0}, lambda params, batch: params["w"])
    gt.sweep(task, gt.sgd(0.5), steps=1).save(tmp_path)
    Layer = collections.namedtuple("Layer", ["w", "b"])
    assert gt.load(tmp_path, like=Layer(0.0, 0.0)).best.params == (0.5, 2)
    for like in {"z": 0.0, "b": 0.0}, {"w": np.zeros(2), "b": 0.0}:
        with pytest.raises(ValueError, match="differ in name or shape at w"):
            gt.load(tmp_path, like=like)


def test_tuple_hyperparams_are_restored_as_tuples(tmp_path):
    task = gt.Task(lambda key, shape: jnp.ones(shape), lambda w, batch: w.sum())
    gt.sweep(task, gt.sgd, gt.grid(learning_rate=0.1, shape=[(2, 3), (4,)]), steps=1).save(tmp_path)
    assert gt.load(tmp_path).best.hyperparams == {"learning_rate": 0.1, "shape": (4,)}


def test_nothing_is_overwritten(finished_sweep, tmp_path):
    (tmp_path / "thesis.tex").write_text("mine")
    for call in run_sweep, finished_sweep[1].save:
        for target in tmp_path, tmp_path / "thesis.tex":
            with pytest.raises(FileExistsError, match="other files"):
                call(target)
    with pytest.raises(FileExistsError):
        finished_sweep[1].save(finished_sweep[0])
    assert [(x.name, x.read_text()) for x in tmp_path.iterdir()] == [("thesis.tex", "mine")]


def test_damage_to_any_file_is_refused_or_harmless(finished_sweep, tmp_path):
    directory, result = finished_sweep
    errors = 0
    for i, file in enumerate(x for x in sorted(directory.rglob("*")) if x.is_file()):
        copy = shutil.copytree(directory, tmp_path / str(i))
        content = bytearray(file.read_bytes() or b" ")
        content[len(content) // 2] ^= 1
        (copy / file.relative_to(directory)).write_bytes(content)
        try:
            regression.assert_same_result(gt.load(copy), result, rtol=0)
        except ValueError as error:
            assert "damaged" in str(error)
            errors += 1
    assert errors == 2


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "sweep.json").write_text(json.dumps({"gradtransforms_format": 99}))
    with pytest.raises(ValueError, match="format 99, which is newer"):
        run_sweep(tmp_path)
