"""Each equivalence that docs/migration.md claims, and each difference that it admits."""

import re
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from optimizer_catalog import assert_close, run_eagerly, sample_tree, unstack_tree

import gradtransforms as gt

PAGE = (Path(__file__).parents[2] / "docs" / "migration.md").read_text(encoding="utf-8")
PARAMS = sample_tree(0)
# The vector's gradients are small enough that the size and position of ε matter.
GRADIENTS = sample_tree(1, 12) | {"b": sample_tree(2, 12)["b"] * np.float32([1e-4, 1e-8])}
NAMES = {"gt": gt, "optax": optax, "lr": 0.05, "wd": 0.1}


def parametrize_from_table(library):
    """The page's rows are the test cases, so that it cannot claim what is not run."""
    rows = re.findall(rf"^\| `({library}\..*?)` \| `(.*?)` \|$", PAGE, re.MULTILINE)
    assert len(rows) == PAGE.count(f"\n| `{library}.") > 5
    return pytest.mark.parametrize(
        "reference, equivalent", rows, ids=[reference for reference, _ in rows]
    )


def train_params(tx, params=PARAMS, gradients=GRADIENTS):
    return run_eagerly(tx, params, gradients)[0]


def train_in_torch(source, params=PARAMS, gradients=GRADIENTS):
    torch = pytest.importorskip("torch")
    tensors = {key: torch.tensor(x) for key, x in params.items()}
    optimizer = eval(source, NAMES | {"optim": torch.optim, "p": list(tensors.values())})
    for grads in unstack_tree(gradients):
        for key, tensor in tensors.items():
            tensor.grad = torch.tensor(grads[key])
        optimizer.step()
    return {key: tensor.numpy() for key, tensor in tensors.items()}


@parametrize_from_table("optax")
def test_optax_equivalence(reference, equivalent):
    assert_close(
        train_params(eval(equivalent, NAMES)),
        train_params(eval(reference, NAMES)),
        rtol=5e-5,
        atol=1e-5,
    )


@parametrize_from_table("optim")
def test_pytorch_equivalence(reference, equivalent):
    assert_close(train_params(eval(equivalent, NAMES)), train_in_torch(reference), atol=2e-6)


def test_complex_parameters_follow_optax_and_real_pairs_follow_pytorch():
    params, gradients = sample_tree(0, dtype=np.complex64), sample_tree(1, 12, dtype=np.complex64)
    equivalent = train_params(gt.adam(0.05), params, gradients)
    assert_close(equivalent, train_params(optax.adam(0.05), params, gradients), atol=1e-5)
    reference = train_in_torch("optim.Adam(p, lr)", params, gradients)
    assert not np.allclose(equivalent["w"], reference["w"], atol=1e-3)
    paired = jax.tree.map(lambda x: x.view(np.float32), (params, gradients, reference))
    assert_close(train_params(gt.adam(0.05), *paired[:2]), paired[2])


def test_optaxs_rmsprop_applies_a_schedule_before_momentum():
    schedule = optax.linear_schedule(0.1, 0.0, 12)
    reference = train_params(optax.rmsprop(schedule, momentum=0.9))
    scaled = gt.scale_by_rms(eps=0, eps_root=1e-8), optax.scale_by_schedule(schedule)
    assert_close(train_params(optax.chain(*scaled, gt.trace(0.9), gt.sgd(1.0))), reference)
    equivalent = train_params(gt.rmsprop(schedule, eps=0, eps_root=1e-8, momentum=0.9))
    assert not np.allclose(equivalent["w"], reference["w"], atol=1e-3)


def test_warmup_cosine_is_optaxs_schedule():
    count = np.arange(15)
    reference = optax.warmup_cosine_decay_schedule(0.0, 0.1, 4, 12, 0.01)
    assert_close(gt.warmup_cosine(0.1, 4, 12, 0.01)(count), reference(count))


@parametrize_from_table("optax")
@pytest.mark.parametrize("lr", [0.05, lambda count: 0.1 / (1 + count)], ids=["rate", "schedule"])
def test_a_converted_optax_state_gives_optaxs_next_step(reference, equivalent, lr):
    reference, equivalent = (eval(source, NAMES | {"lr": lr}) for source in (reference, equivalent))
    earlier = jax.tree.map(lambda g: g[:3], GRADIENTS)
    params, old = run_eagerly(reference, PARAMS, earlier)
    grads = unstack_tree(GRADIENTS)[3]
    update, _ = equivalent.update(grads, gt.convert_state(old, equivalent, params), params)
    assert_close(update, reference.update(grads, old, params)[0], rtol=5e-5, atol=1e-9)
