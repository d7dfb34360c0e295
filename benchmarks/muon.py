"""Muon's whole jitted update on transformer blocks, beside `optax.contrib.muon`."""

import importlib.util

import jax
import jax.numpy as jnp
import numpy as np
import optax

import gradtransforms as gt
from benchmarks import workloads
from benchmarks.timing import Row, time_alternately

BLOCKS_BY_WIDTH = {64: 4, 128: 4, 201: 3, 256: 4, 512: 2, 1024: 2}
PEER = "optax.contrib.muon"
DOWNLOADERS = ("huggingface_hub", "safetensors", "tokenizers")


def draw_gaussian_gradients(width, blocks):
    rng, shapes = np.random.default_rng(0), workloads.block_shapes(width)
    return [
        {
            name: jnp.asarray(rng.standard_normal(shape, np.float32))
            for name, shape in shapes.items()
        }
        for _ in range(blocks)
    ]


def compute_transformer_gradients(data, width, blocks):
    """The blocks' gradients at the start of training, on more tokens than the width."""
    heads = next(n for n in (4, 3, 1) if width % n == 0)
    model = workloads.transformer(data, width, blocks, heads=heads)
    batch = tuple(x[: max(16, width // 16)] for x in model.train)
    return jax.jit(jax.grad(model.loss))(model.init(jax.random.key(0)), batch)["blocks"]


class Stepper:
    """Calls one optimizer's jitted update again and again, donating its state."""

    def __init__(self, tx, params):
        self.tx, self.params, self.state = tx, params, tx.init(params)
        self.update = jax.jit(tx.update, donate_argnums=1)

    def __call__(self):
        updates, self.state = self.update(self.params, self.state, self.params)
        return updates

    def take_first_step(self, gradients):
        return self.update(gradients, self.tx.init(gradients), gradients)[0]


def compute_singular_values(x):
    x = np.float64(x if len(x) <= x.shape[1] else x.T)
    return np.sqrt(np.linalg.eigvalsh(x @ x.T).clip(0))


def measure_quality(sides, gradients):
    """For each side and matrix: the alignment ⟨U, G⟩ / (‖U‖₂ ‖G‖*), and the step's length."""
    matrices = [np.float64(g) for g in jax.tree.leaves(gradients)]
    nuclear = [compute_singular_values(g).sum() for g in matrices]
    found = []
    for side in sides.values():
        steps = [-np.float64(u) for u in jax.tree.leaves(side.take_first_step(gradients))]
        aligned = [np.vdot(u, g) / compute_singular_values(u)[-1] for u, g in zip(steps, matrices)]
        found.append([np.divide(aligned, nuclear), list(map(np.linalg.norm, steps))])
    return np.array(found)


def format_quality(kind, found):
    (ours, our_lengths), (theirs, their_lengths) = found
    behind = int(np.sum(ours < theirs))
    return (
        f"{kind}: alignment {ours.mean():.2f} against {theirs.mean():.2f}, lower on {behind} of "
        f"{len(ours)}, step at least {min(our_lengths / their_lengths):.2f} as long"
    )


def create_steppers(params):
    return {
        "ours": Stepper(gt.muon(0.01), params),
        PEER: Stepper(optax.contrib.muon(0.01, consistent_rms=0.2), params),
    }


def compute_pretrained_gradients(data):
    """The gradients of distilgpt2's 24 hidden matrices, on 2,048 tokens."""
    model = workloads.distilgpt2(data)
    batch = tuple(x[: model.batch_size] for x in model.train)
    gradients = jax.jit(jax.grad(model.loss))(model.init(None), batch)
    return {name: g for name, g in gradients.items() if g.ndim == 2 and ".h." in name}


def make_long_tailed_matrices(width):
    """Square matrices whose singular values fall as 1/√k, 1/k, 1/k^1.5 and 1/k²."""
    u, v = np.linalg.qr(np.random.default_rng(0).standard_normal((2, width, width)))[0]
    ranks = np.arange(1.0, width + 1)
    return [jnp.float32(u * ranks**-power @ v) for power in (0.5, 1, 1.5, 2)]


def time_steppers(work, sides, notes, rounds):
    times = time_alternately(sides, rounds)
    return Row(work, times["ours"], PEER, times[PEER], 2, "; ".join(notes))


def rows(options):
    sizes = {16: 2, 21: 1} if options.quick else BLOCKS_BY_WIDTH
    for width, blocks in sizes.items():
        work = f"Muon update, width {width}, {blocks} blocks"
        if options.only not in work:
            continue
        gaussian = draw_gaussian_gradients(width, blocks)
        sides = create_steppers(gaussian)
        notes = [format_quality("Gaussian", measure_quality(sides, gaussian[-1:]))]
        if options.data is not None:
            real = compute_transformer_gradients(options.data, width, blocks)
            notes.append(format_quality("transformer", measure_quality(sides, real[-1:])))
        yield time_steppers(work, sides, notes, 3 if options.quick or width > 512 else 7)

    for width in [16] if options.quick else [256, 1024, 2048]:
        work = f"Muon's step on long tails, width {width}"
        if options.only in work:
            tails = make_long_tailed_matrices(width)
            quality = measure_quality(create_steppers(tails), tails)
            yield Row(work, note=format_quality("Four powers", quality))

    work = "Muon update, pretrained distilgpt2"
    if options.data is None or options.quick or options.only not in work:
        return
    if missing := [name for name in DOWNLOADERS if not importlib.util.find_spec(name)]:
        yield Row(work, note=f"needs {', '.join(missing)}")
        return
    gradients = compute_pretrained_gradients(options.data)
    sides = create_steppers(gradients)
    note = format_quality("Its gradients", measure_quality(sides, gradients))
    yield time_steppers(work, sides, [note], 3)
