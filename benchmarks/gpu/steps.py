"""Optimizer steps at the shapes of GPT-2 (124M parameters), beside optax and PyTorch.

A step updates float32 parameters in place from fixed Gaussian gradients. Adam takes every leaf.
Muon and SOAP take the 48 hidden matrices, since `torch.optim.Muon` accepts nothing but matrices.
"""

import functools
import importlib.util
from typing import NamedTuple

import jax
import numpy as np
import optax

import gradtransforms as gt
from benchmarks.gpu.processes import run_isolated
from benchmarks.timing import Row, Timing, timed

LEARNING_RATE = 1e-3
STEPS_PER_SAMPLE = 20
"""SOAP's default `precondition_frequency`, so that each sample includes one refresh."""
SAMPLE_COUNT = 5
CHECKED_LEAF = "h.0.mlp.c_fc.weight"
JAX_OPTIMIZERS = {
    "gt.adam": gt.adam,
    "optax.adam": optax.adam,
    "gt.muon": gt.muon,
    "optax.contrib.muon": lambda rate: optax.contrib.muon(rate, consistent_rms=0.2),
    "gt.soap": gt.soap,
}
TORCH_ADAM, TORCH_MUON = "torch.optim.Adam(fused=True)", "torch.optim.Muon"
TORCH_MUON_GRAPH = "torch.optim.Muon in a CUDA graph"


class StepMeasurement(NamedTuple):
    timing: Timing
    compile_timing: Timing | None
    first_update: np.ndarray
    """Of `CHECKED_LEAF`."""


def list_shapes(matrices_only, quick):
    width, depth, vocabulary_size = (8, 1, 32) if quick else (768, 12, 50_257)
    kernels = {
        "attn.c_attn": (width, 3 * width),
        "attn.c_proj": (width, width),
        "mlp.c_fc": (width, 4 * width),
        "mlp.c_proj": (4 * width, width),
    }
    layers = {f"h.{i}.{name}": shape for i in range(depth) for name, shape in kernels.items()}
    shapes = {f"{name}.weight": shape for name, shape in layers.items()}
    if matrices_only:
        return shapes
    norms = ["ln_f", *(f"h.{i}.ln_{j}" for i in range(depth) for j in (1, 2))]
    shapes |= {f"{name}.bias": shape[1:] for name, shape in layers.items()}
    shapes |= {f"{name}.{part}": (width,) for name in norms for part in ("weight", "bias")}
    return shapes | {"wte.weight": (vocabulary_size, width), "wpe.weight": (1024, width)}


@functools.cache
def draw_gradient(shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def time_steps(take_step, synchronize):
    """The time per step, with steps dispatched asynchronously as in a training loop."""

    def take_steps():
        for _ in range(STEPS_PER_SAMPLE):
            take_step()
        synchronize()

    take_steps()
    return Timing.of([timed(take_steps)[0] / STEPS_PER_SAMPLE for _ in range(SAMPLE_COUNT)])


def measure_jax_step(optimizer_name, shapes):
    tx = JAX_OPTIMIZERS[optimizer_name](LEARNING_RATE)
    grads = jax.device_put({name: draw_gradient(shape) for name, shape in shapes.items()})
    params = jax.device_put({name: np.zeros(shape, np.float32) for name, shape in shapes.items()})
    carry = jax.block_until_ready((params, tx.init(params)))

    @functools.partial(jax.jit, donate_argnums=0)
    def apply_step(carry, grads):
        updates, state = tx.update(grads, carry[1], carry[0])
        return optax.apply_updates(carry[0], updates), state

    compile_seconds, compiled = timed(lambda: apply_step.lower(carry, grads).compile())

    def take_step():
        nonlocal carry
        carry = compiled(carry, grads)

    take_step()
    first_update = np.array(carry[0][CHECKED_LEAF])
    timing = time_steps(take_step, lambda: jax.block_until_ready(carry))
    if not np.isfinite(np.asarray(carry[0][CHECKED_LEAF])).all():
        raise FloatingPointError(f"{optimizer_name} made {CHECKED_LEAF} non-finite.")
    return StepMeasurement(timing, Timing(compile_seconds), first_update)


def measure_torch_step(optimizer_name, shapes):
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    params = {name: torch.zeros(shape, device=device) for name, shape in shapes.items()}
    for name, param in params.items():
        param.grad = torch.tensor(draw_gradient(shapes[name]), device=device)
    if optimizer_name == TORCH_ADAM:
        optimizer = torch.optim.Adam(params.values(), LEARNING_RATE, fused=True)
    else:
        optimizer = torch.optim.Muon(
            params.values(), LEARNING_RATE, weight_decay=0, adjust_lr_fn="match_rms_adamw"
        )
    take_step = optimizer.step
    take_step()
    first_update = params[CHECKED_LEAF].cpu().numpy().copy()
    if optimizer_name == TORCH_MUON_GRAPH and device == "cuda":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            optimizer.step()
        take_step = graph.replay
    timing = time_steps(take_step, getattr(torch, device).synchronize)
    return StepMeasurement(timing, None, first_update)


def compute_alignment(update):
    """⟨U, G⟩ / (‖U‖₂ ‖G‖*) for the step −U, which is 1 for the exact polar factor."""
    step, gradient = -np.float64(update), np.float64(draw_gradient(update.shape))
    step_values, gradient_values = (np.sqrt(np.linalg.eigvalsh(x @ x.T)) for x in (step, gradient))
    return np.vdot(step, gradient) / step_values.max() / gradient_values.sum()


def compare_alignments(ours, theirs):
    return f"alignment {compute_alignment(ours):.2f} against {compute_alignment(theirs):.2f}"


def compare_updates(ours, theirs):
    return f"first updates differ by {np.linalg.norm(ours - theirs) / np.linalg.norm(theirs):.0e}"


def compare_steps(work, optimizer_name, peers, compare_quality, target, shapes, deadline):
    ours = run_isolated(measure_jax_step, optimizer_name, shapes, deadline=deadline)
    if not peers:
        yield Row(f"{work} step", ours.timing, note=f"mean of {STEPS_PER_SAMPLE} steps")
        yield Row(f"{work} trace and compile", ours.compile_timing)
    for peer in peers:
        if peer not in JAX_OPTIMIZERS and importlib.util.find_spec("torch") is None:
            yield Row(f"{work} step", ours.timing, peer, note="needs PyTorch")
            continue
        measure = measure_jax_step if peer in JAX_OPTIMIZERS else measure_torch_step
        theirs = run_isolated(measure, peer, shapes, deadline=deadline)
        note = compare_quality(ours.first_update, theirs.first_update)
        yield Row(f"{work} step", ours.timing, peer, theirs.timing, target, note)
        if theirs.compile_timing:
            yield Row(f"{work} trace and compile", ours.compile_timing, peer, theirs.compile_timing)


def list_steps(options):
    muon_peers = ["optax.contrib.muon", TORCH_MUON, TORCH_MUON_GRAPH]
    for work, *comparison in [
        ("Adam", "gt.adam", ["optax.adam", TORCH_ADAM], compare_updates, 1),
        ("Muon", "gt.muon", muon_peers, compare_alignments, 2),
        ("SOAP", "gt.soap", [], None, None),
    ]:
        shapes = list_shapes(work != "Adam", options.quick)
        yield work, functools.partial(compare_steps, work, *comparison, shapes, options.deadline)
