"""The tasks that the benchmarks train, as plain functions that both sides can use."""

import dataclasses
import re
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import gradtransforms as gt


@dataclasses.dataclass
class Workload:
    init: Callable
    loss: Callable
    evaluate: Callable
    train: tuple | None
    batch_size: int = 64
    convolves: bool = False
    held_out: tuple | None = None
    """The rows that `evaluate` uses. `score(params, rows)` evaluates on any of them."""
    score: Callable | None = None

    def task(self):
        data = None if self.train is None else gt.minibatches(self.train, self.batch_size)
        return gt.Task(self.init, self.loss, data, self.evaluate)


def dense(key, rows, columns):
    return jax.random.normal(key, (rows, columns)) / np.sqrt(rows)


def mlp(sizes, activation):
    def init(key):
        keys = jax.random.split(key, len(sizes) - 1)
        return [{"w": dense(k, m, n), "b": jnp.zeros(n)} for k, m, n in zip(keys, sizes, sizes[1:])]

    def apply(params, x):
        for layer in params[:-1]:
            x = activation(x @ layer["w"] + layer["b"])
        return x @ params[-1]["w"] + params[-1]["b"]

    return init, apply


def supervised(init, loss, x, y, held_out, batch_size, **rest):
    train, valid = ((jnp.asarray(x[rows]), jnp.asarray(y[rows])) for rows in (~held_out, held_out))
    rest |= {"held_out": valid, "score": loss}
    return Workload(init, loss, lambda params: loss(params, valid), train, batch_size, **rest)


def regression(x, y, held_out, width, depth, batch_size=64):
    x, y = ((a - a[~held_out].mean(0)) / a[~held_out].std(0) for a in (x, y))
    init, apply = mlp([x.shape[1], *[width] * depth, y.shape[1]], jnp.tanh)

    def loss(params, batch):
        return jnp.mean((apply(params, batch[0]) - batch[1]) ** 2)

    return supervised(init, loss, np.float32(x), np.float32(y), held_out, batch_size)


def a_fifth_of(count):
    return np.random.default_rng(0).permutation(count) < count // 5


def quadratic():
    def loss(params, batch=None):
        return (params[0] ** 2 + 30 * params[1] ** 2) / 2

    return Workload(lambda key: jax.random.normal(key, (2,)), loss, loss, None)


def airfoil_noise(data: Path, width=64, depth=2):
    table = np.loadtxt(data / "airfoil_self_noise.dat")
    # Rows are frequency sweeps of one configuration, so a split by row would leak.
    _, configuration = np.unique(table[:, 1:4], axis=0, return_inverse=True)
    held_out = a_fifth_of(configuration.max() + 1)[configuration]
    table[:, [0, 4]] = np.log(table[:, [0, 4]])
    return regression(table[:, :5], table[:, 5:], held_out, width, depth)


def airfoil_cfd(data: Path, width=64, depth=2):
    table = np.loadtxt(data / "airfoil_cfd_6d.csv", delimiter=",", skiprows=1)
    return regression(table[:, :6], table[:, 6:], a_fifth_of(len(table)), width, depth)


def classification(init, apply, x, y, held_out, batch_size, **rest):
    def loss(params, batch):
        logits = apply(params, batch[0])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()

    return supervised(init, loss, x, y, held_out, batch_size, **rest)


def digits(init, apply, **rest):
    from sklearn.datasets import load_digits

    x, y = load_digits(return_X_y=True)
    return classification(
        init, apply, np.float32(x / 16), np.int32(y), a_fifth_of(len(y)), 64, **rest
    )


def digits_mlp(width=128, depth=2):
    return digits(*mlp([64, *[width] * depth, 10], jax.nn.relu))


def breast_cancer(width=64, depth=2):
    from sklearn.datasets import load_breast_cancer

    x, y = load_breast_cancer(return_X_y=True)
    held_out = np.random.default_rng(0).permutation(len(y)) < len(y) // 2
    x = np.float32((x - x[~held_out].mean(0)) / x[~held_out].std(0))
    init, apply = mlp([x.shape[1], *[width] * depth, 2], jax.nn.relu)
    return classification(init, apply, x, np.int32(y), held_out, 32)


def digits_conv(channels=16):
    def init(key):
        a, b, c = jax.random.split(key, 3)
        return {
            "first": dense(a, 9, channels).reshape(3, 3, 1, channels),
            "second": dense(b, 9 * channels, channels).reshape(3, 3, channels, channels),
            "head": dense(c, 16 * channels, 10),
            "bias": jnp.zeros(10),
        }

    def apply(params, x):
        x = x.reshape(-1, 8, 8, 1)
        for name, stride in (("first", 1), ("second", 2)):
            layout = ("NHWC", "HWIO", "NHWC")
            x = jax.lax.conv_general_dilated(
                x, params[name], (stride, stride), "SAME", dimension_numbers=layout
            )
            x = jax.nn.relu(x)
        return x.reshape(len(x), -1) @ params["head"] + params["bias"]

    return digits(init, apply, convolves=True)


def block_shapes(width):
    square = dict.fromkeys(("query", "key", "value", "out"), (width, width))
    return {**square, "up": (width, 4 * width), "down": (4 * width, width)}


def transformer(data: Path, width=64, depth=2, context=32, batch_size=16, heads=4):
    text = np.frombuffer((data / "tinyshakespeare.txt").read_bytes(), np.uint8)
    alphabet, codes = np.unique(text, return_inverse=True)
    windows = np.int32(codes[: len(codes) // (context + 1) * (context + 1)]).reshape(
        -1, context + 1
    )
    held_out = np.arange(len(windows)) >= len(windows) - 256

    def init(key):
        keys = iter(jax.random.split(key, 3 + 6 * depth))
        return {
            "tokens": 0.1 * jax.random.normal(next(keys), (len(alphabet), width)),
            "positions": 0.1 * jax.random.normal(next(keys), (context, width)),
            "head": dense(next(keys), width, len(alphabet)),
            "blocks": [
                {name: dense(next(keys), *shape) for name, shape in block_shapes(width).items()}
                for _ in range(depth)
            ],
        }

    def apply(params, tokens):
        x = params["tokens"][tokens] + params["positions"]
        for block in params["blocks"]:
            h = jax.nn.standardize(x)
            q, k, v = (
                (h @ block[name]).reshape(*tokens.shape, heads, -1)
                for name in ("query", "key", "value")
            )
            x = (
                x
                + jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape)
                @ block["out"]
            )
            x = x + jax.nn.relu(jax.nn.standardize(x) @ block["up"]) @ block["down"]
        return jax.nn.standardize(x) @ params["head"]

    return classification(init, apply, windows[:, :-1], windows[:, 1:], held_out, batch_size)


def labelled_sentences(data):
    files = sorted((data / "sentiment").glob("*_labelled.txt"))
    lines = [line for file in files for line in file.read_bytes().decode().split("\n") if line]
    return zip(*(line.rsplit("\t", 1) for line in lines))


def sentences(data):
    """Each sentence's distinct words and a bias as padded indices, its sign, and their number."""
    texts, labels = labelled_sentences(data)
    bags = [sorted({"<bias>", *re.findall(r"[a-z0-9']+", text.lower())}) for text in texts]
    index = {word: i for i, word in enumerate(sorted(set().union(*bags)))}
    words = np.full((len(bags), max(map(len, bags))), len(index), np.int32)
    for row, bag in zip(words, bags):
        row[: len(bag)] = [index[word] for word in bag]
    return jnp.asarray(words), 2 * jnp.array(list(map(float, labels))) - 1, len(index)


def logistic_loss(weights, words, sign):
    return jax.nn.softplus(-sign * weights.at[words].get(mode="fill", fill_value=0).sum())


def sentiment(data: Path):
    words, signs, features = sentences(data)

    def loss(weights, batch):
        return jax.vmap(logistic_loss, (None, 0, 0))(weights, *batch).mean()

    held_out = a_fifth_of(len(signs))
    return supervised(lambda key: jnp.zeros(features), loss, words, signs, held_out, 16)


def physics_informed(width=32, depth=3, batch_size=64):
    """Poisson's equation on the unit square, solved from its residual alone.

    The score is the mean squared error against the exact solution, which training never sees.
    """
    init, apply = mlp([2, *[width] * depth, 1], jnp.tanh)

    def exact(point):
        x, y = jnp.pi * point
        return jnp.sin(x) * jnp.sin(y) + jnp.sin(3 * x) * jnp.sin(2 * y) / 4

    def solution(params, point):
        vanishes_on_the_boundary = 16 * jnp.prod(point * (1 - point))
        return vanishes_on_the_boundary * apply(params, 2 * point - 1)[0]

    def laplacian(function, point):
        def second_derivative(direction):
            def slope(at):
                return jax.jvp(function, (at,), (direction,))[1]

            return jax.jvp(slope, (point,), (direction,))[1]

        return jax.vmap(second_derivative)(jnp.eye(2)).sum()

    def loss(params, batch):
        points, sources = batch
        found = jax.vmap(lambda point: laplacian(lambda at: solution(params, at), point))(points)
        return jnp.mean((found - sources) ** 2)

    rng = np.random.default_rng(0)
    points, held_out = (jnp.asarray(rng.random((count, 2), np.float32)) for count in (4096, 1024))
    sources = jax.jit(jax.vmap(lambda point: laplacian(exact, point)))(points)

    def score(params, rows):
        errors = jax.vmap(lambda point: solution(params, point) - exact(point))(rows[0])
        return jnp.mean(errors**2)

    train, rest = (points, sources), {"held_out": (held_out,), "score": score}
    return Workload(
        init, loss, lambda params: score(params, (held_out,)), train, batch_size, **rest
    )


def distilgpt2(data: Path, context=256, batch_size=8):
    """The pretrained distilbert/distilgpt2, under its checkpoint's flat names, on Shakespeare."""
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file
    from tokenizers import Tokenizer

    def download(name):
        return hf_hub_download("distilbert/distilgpt2", name)

    text = (data / "tinyshakespeare.txt").read_text()
    ids = Tokenizer.from_file(download("tokenizer.json")).compile().encode(text[:200_000]).ids
    windows = np.int32(ids[: len(ids) // (context + 1) * (context + 1)]).reshape(-1, context + 1)

    def init(key):
        stored = load_file(download("model.safetensors"))
        masks = [name for name in stored if name.endswith(".attn.bias")]
        return {name: jnp.asarray(x) for name, x in stored.items() if name not in masks}

    def apply(params, tokens):
        def linear(name, x):
            return x @ params[f"transformer.{name}.weight"] + params[f"transformer.{name}.bias"]

        def norm(name, x):
            scale, bias = (params[f"transformer.{name}.{part}"] for part in ("weight", "bias"))
            return jax.nn.standardize(x) * scale + bias

        table = params["transformer.wte.weight"]
        x = table[tokens] + params["transformer.wpe.weight"][:context]
        for block in (f"h.{i}" for i in range(6)):
            fused = linear(f"{block}.attn.c_attn", norm(f"{block}.ln_1", x))
            q, k, v = jnp.unstack(fused.reshape(*tokens.shape, 3, 12, 64), axis=2)
            attended = jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape)
            x = x + linear(f"{block}.attn.c_proj", attended)
            hidden = jax.nn.gelu(linear(f"{block}.mlp.c_fc", norm(f"{block}.ln_2", x)))
            x = x + linear(f"{block}.mlp.c_proj", hidden)
        return norm("ln_f", x) @ table.T

    held_out = np.arange(len(windows)) >= len(windows) - batch_size
    return classification(init, apply, windows[:, :-1], windows[:, 1:], held_out, batch_size)
