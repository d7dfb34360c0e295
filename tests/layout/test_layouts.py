"""Layout inference on real models. Each expected matrix is the layer's inputs by its outputs."""

import re

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import gradtransforms as gt

KEY = jax.random.key(0)
WIDTH, HEADS, HIDDEN, VOCABULARY_SIZE, LAYERS = 12, 4, 20, 50, 3


def make_abstract_tree(shapes):
    def is_shape(x):
        return isinstance(x, tuple) and all(isinstance(size, int) for size in x)

    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x, jnp.float32), shapes, is_leaf=is_shape)


def get_matrix_shapes(params, **hyperparams):
    """Return (count, rows, columns) for each leaf that Muon orthogonalizes, by its names."""
    table = gt.routing(gt.muon(0.1, **hyperparams), params)
    return {
        " ".join(re.findall(r"\w+", path.removesuffix(".value"))): x.axes.stack_shape(x.shape)
        for path, x in table.items()
        if x.axes is not None
    }


def get_block_shapes(count):
    return sorted([(count, WIDTH, WIDTH)] * 4 + [(count, WIDTH, HIDDEN), (count, HIDDEN, WIDTH)])


class Block(nn.Module):
    biased: bool
    normed: bool

    @nn.compact
    def __call__(self, x, _=None):
        x = nn.RMSNorm()(x) if self.normed else x
        x = nn.MultiHeadDotProductAttention(HEADS, use_bias=self.biased)(x)
        x = nn.Dense(HIDDEN, use_bias=self.biased, name="first")(x)
        return nn.Dense(WIDTH, use_bias=self.biased, name="second")(x), None


class Transformer(nn.Module):
    axis: int | None
    biased: bool
    normed: bool

    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(VOCABULARY_SIZE, WIDTH)(tokens)
        x += self.param("pos_embedding", nn.initializers.zeros, (1, 5, WIDTH))
        if self.axis is None:
            x, _ = Block(self.biased, self.normed)(x)
        else:
            options = {"variable_axes": {"params": self.axis}, "split_rngs": {"params": True}}
            scanned = nn.scan(Block, length=LAYERS, **options)
            x, _ = scanned(self.biased, self.normed, name="trunk")(x)
        return nn.Dense(VOCABULARY_SIZE)(nn.LayerNorm()(x))


@pytest.mark.parametrize("biased", [True, False])
@pytest.mark.parametrize(
    "axis, normed", [(None, True), (None, False), (0, True), (0, False), (1, True)]
)
def test_a_linen_transformer(axis, biased, normed):
    params = jax.eval_shape(Transformer(axis, biased, normed).init, KEY, jnp.zeros((1, 5), int))
    assert sorted(get_matrix_shapes(params).values()) == get_block_shapes(
        1 if axis is None else LAYERS
    )


def make_expert_stack(**options):
    axes = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
    return nn.vmap(nn.Dense, in_axes=None, axis_size=5, **axes)(7, **options)


@pytest.mark.parametrize(
    "layer, inputs, expected",
    [
        (nn.Conv(7, (3,)), (1, 9, 6), (1, 18, 7)),
        (nn.Conv(7, (3,), use_bias=False), (1, 9, 6), (1, 18, 7)),
        (nn.Conv(7, (4, 4), use_bias=False, name="stem"), (1, 9, 9, 6), (1, 96, 7)),
        (nn.Conv(7, (1, 5), use_bias=False), (1, 9, 9, 6), (1, 30, 7)),
        (nn.Conv(7, (2, 3, 3)), (1, 9, 9, 9, 6), (1, 108, 7)),
        (nn.ConvTranspose(7, (3, 3)), (1, 9, 9, 6), (1, 54, 7)),
        (nn.DenseGeneral((2, 7)), (1, 6), (1, 6, 14)),
        (nn.DenseGeneral(7, axis=(1, 2)), (1, 2, 6), (1, 12, 7)),
        (make_expert_stack(), (1, 6), (5, 6, 7)),
        (make_expert_stack(use_bias=False), (1, 6), (5, 6, 7)),
    ],
)
def test_linen_layers(layer, inputs, expected):
    params = jax.eval_shape(layer.init, KEY, jnp.ones(inputs))["params"]
    name = layer.name or f"{type(layer).__name__}_0"  # as it is called inside a model
    assert list(get_matrix_shapes({name: params}).values()) == [expected]


@pytest.mark.parametrize("stacked", [True, False])
def test_an_nnx_transformer_has_one_layout_in_init_and_update(stacked):
    def make_block(key):
        rngs = nnx.Rngs(key)
        return nnx.Dict(
            before=nnx.LayerNorm(WIDTH, rngs=rngs),
            mixer=nnx.MultiHeadAttention(HEADS, WIDTH, decode=False, rngs=rngs),
            first=nnx.Linear(WIDTH, HIDDEN, use_bias=False, rngs=rngs),
            second=nnx.Linear(HIDDEN, WIDTH, rngs=rngs),
        )

    def make_model():
        trunk = nnx.vmap(make_block)(jax.random.split(KEY, LAYERS)) if stacked else make_block(KEY)
        ends = (
            nnx.Embed(VOCABULARY_SIZE, WIDTH, rngs=nnx.Rngs(0)),
            nnx.Linear(WIDTH, VOCABULARY_SIZE, rngs=nnx.Rngs(0)),
        )
        return nnx.state(nnx.Dict(start=ends[0], trunk=trunk, end=ends[1]), nnx.Param)

    params = jax.eval_shape(make_model)
    assert sorted(get_matrix_shapes(params).values()) == get_block_shapes(LAYERS if stacked else 1)
    assert get_matrix_shapes(nnx.as_pure(params)) == get_matrix_shapes(params)


@pytest.mark.parametrize("count", [None, 1, LAYERS, WIDTH])
def test_equinox_layers(count):
    def make_layers(key):
        return {
            "a": eqx.nn.Embedding(VOCABULARY_SIZE, WIDTH, key=key),
            "b": eqx.nn.LayerNorm((5, WIDTH)),
            "c": eqx.nn.RMSNorm(WIDTH),
            "d": eqx.nn.Linear(WIDTH, HIDDEN, use_bias=False, key=key),
            "e": eqx.nn.Conv1d(6, 7, 3, use_bias=False, key=key),
            "f": eqx.nn.ConvTranspose2d(6, 7, (2, 3), key=key),
            "g": eqx.nn.GRUCell(6, 7, key=key),
            "h": eqx.nn.MLP(2, 3, 4, 0, key=key),
        }

    def make_model():
        trunk = (
            eqx.filter_vmap(make_layers)(jax.random.split(KEY, count))
            if count
            else make_layers(KEY)
        )
        return trunk, eqx.nn.GroupNorm(2, 4)

    expected = {"d weight": (HIDDEN, WIDTH), "e weight": (7, 18), "f weight": (7, 36)}
    expected |= {"g weight_ih": (21, 6), "g weight_hh": (21, 7), "h layers 0 weight": (3, 2)}
    actual = get_matrix_shapes(eqx.filter_eval_shape(make_model))
    assert actual == {f"0 {name}": (count or 1, *sides) for name, sides in expected.items()}


# Each leaf's shape, and its matrices if it is a hidden layer's kernel.
MODELS = {
    "GPT-2 checkpoint": {
        "transformer.wte.weight": [(50257, 768)],
        "transformer.wpe.weight": [(1024, 768)],
        "transformer.h.0.ln_1.weight": [(768,)],
        "transformer.h.0.attn.bias": [(1, 1, 1024, 1024)],
        "transformer.h.0.attn.c_attn.weight": [(768, 2304), (1, 768, 2304)],
        "transformer.h.0.attn.c_attn.bias": [(2304,)],
        "transformer.h.0.attn.c_proj.weight": [(768, 768), (1, 768, 768)],
        "lm_head.weight": [(50257, 768)],
    },
    "Llama checkpoint with experts": {
        "model.embed_tokens.weight": [(128256, 4096)],
        "model.layers.0.input_layernorm.weight": [(4096,)],
        "model.layers.0.self_attn.k_proj.weight": [(1024, 4096), (1, 1024, 4096)],
        "model.layers.0.mlp.gate.weight": [(8, 4096), (1, 8, 4096)],
        "model.layers.0.mlp.experts.down_proj": [(8, 4096, 1536), (8, 4096, 1536)],
    },
    "vision checkpoints": {
        "embeddings.cls_token": [(1, 1, 768)],
        "embeddings.position_embeddings": [(1, 197, 768)],
        "embeddings.patch_embeddings.projection.weight": [(768, 3, 16, 16), (1, 768, 768)],
        "embeddings.patch_embeddings.projection.bias": [(768,)],
        "layer1.0.conv1.weight": [(64, 32, 3, 3), (1, 64, 288)],
        "layer1.0.downsample.0.weight": [(64, 32, 1, 1), (1, 64, 32)],
        "encoder.conv1.weight": [(384, 80, 3), (1, 384, 240)],
        "classifier.weight": [(1000, 768)],
    },
    "stacked checkpoint": {
        "shared.weight": [(100, 16)],
        "body.first.weight": [(6, 16)],
        "body.post_attention_layernorm.weight": [(6, 16)],
        "body.k_proj.weight": [(6, 4, 16), (6, 4, 16)],
    },
    "experts in stacked layers": {
        "trunk/ln/scale": [(6, 16)],
        "trunk/moe/router": [(6, 16, 4), (6, 16, 4)],
        "trunk/moe/w1": [(6, 4, 16, 32), (24, 16, 32)],
    },
    "grouped-query attention": {
        "attn/q/kernel": [(24, 8, 4), (1, 24, 32)],
        "attn/k/kernel": [(24, 2, 4), (1, 24, 8)],
        "attn/o/kernel": [(8, 4, 24), (1, 32, 24)],
    },
    "stacked attention without heads": {
        "wq": [(6, 16, 16), (6, 16, 16)],
        "wo": [(6, 16, 16), (6, 16, 16)],
    },
    "convolutions that share a window": {
        "layers/first": [(3, 3, 1, 8), (1, 9, 8)],
        "layers/second": [(3, 3, 8, 8), (1, 72, 8)],
    },
    "stacked convolutions": {
        "trunk/Conv_0/kernel": [(3, 3, 3, 8, 8), (3, 72, 8)],
        "trunk/BatchNorm_0/scale": [(3, 8)],
    },
    "written by hand": {
        "w1": [(4, 8, 16), (4, 8, 16)],
        "b1": [(4, 16)],
        "w2": [(4, 16, 1), (4, 16, 1)],
        "b2": [(4, 1)],
    },
    "biases that broadcast": {
        "W1": [(8, 5), (1, 8, 5)],
        "b1": [(8, 1)],
        "W2": [(8, 3), (1, 8, 3)],
        "b2": [(1, 3)],
    },
    "a stack beside a layer of its width": {
        "input": [(5, 16), (1, 5, 16)],
        "body/scale": [(4, 16)],
        "body/w": [(4, 16, 16), (4, 16, 16)],
    },
    "one stack among flat names": {
        "w1": [(4, 3, 5, 8), (4, 15, 8)],
        "b1": [(4, 8)],
        "w2": [(8, 2), (1, 8, 2)],
    },
    "coefficients": {"beta": [(8, 3), (1, 8, 3)], "film/beta": [(8, 3)], "film/gamma": [(8, 3)]},
    "low-rank factors": {"a": [(16, 2), (1, 16, 2)], "b": [(2, 16), (1, 2, 16)]},
}


@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
def test_flat_names(model):
    params = make_abstract_tree({name: shape for name, (shape, *_) in model.items()})
    expected = {re.sub("[./]", " ", name): x[1] for name, x in model.items() if len(x) > 1}
    assert get_matrix_shapes(params) == expected


def test_pairs_without_names():
    params = make_abstract_tree([((4, 8, 16), (4, 16)), ((5, 8, 16), (16,))])
    assert get_matrix_shapes(params) == {"0 0": (4, 8, 16), "1 0": (1, 40, 16)}


@given(st.lists(st.integers(2, 9), min_size=5, max_size=5))
def test_a_stack_has_the_layout_of_its_layer_whatever_sizes_coincide(sizes):
    count, width, heads, size, hidden = sizes
    layer = {
        "norm": {"scale": (width,)},
        "query": {"kernel": (width, heads, size), "bias": (heads, size)},
        "out": {"kernel": (heads, size, width), "bias": (width,)},
        "up": {"kernel": (width, hidden)},
    }
    stack = jax.eval_shape(
        lambda x: jax.tree.map(lambda y: jnp.stack([y] * count), x), make_abstract_tree(layer)
    )
    sides = {"query": (width, heads * size), "out": (heads * size, width), "up": (width, hidden)}
    for params, n in (make_abstract_tree(layer), 1), (stack, count):
        assert get_matrix_shapes(params) == {f"{name} kernel": (n, *x) for name, x in sides.items()}


@pytest.mark.parametrize(
    "make",
    [gt.muon, gt.soap, lambda rate: gt.steepest_descent(rate, gt.norms.Spectral())],
    ids=["muon", "soap", "spectral"],
)
@pytest.mark.parametrize(
    "shapes",
    [
        {"odd": (4, 8, 16)},
        {"odd": (2, 4, 8, 16)},
        {"odd": {"kernel": (4, 4, 16), "bias": (4, 16)}},
        {"odd_conv": {"kernel": (6, 3, 3, 8, 8)}},
        {"odd": {"q": (8, 32, 4), "mix": (8, 4, 32)}},
    ],
    ids=str,
)
def test_an_ambiguous_layout_is_rejected_with_the_choices(make, shapes):
    with pytest.raises(ValueError, match=r"\['odd.*of shape.*MatrixAxes\(\d, \d\) for a stack"):
        make(0.1).init(make_abstract_tree(shapes))


def test_matrices_overrides_the_inferred_layout():
    params = make_abstract_tree(
        {"embedding": (9, 4), "head": (4, 9), "odd": (2, 3, 4), "layer": {"w": (4, 5), "b": (5,)}}
    )
    choices = {"embedding": True, "head": None, "odd": gt.MatrixAxes(1, 2), "layer": False}
    assert get_matrix_shapes(params, matrices=choices) == {"embedding": (1, 9, 4), "odd": (2, 3, 4)}
    choices = {"embedding": False, "head": None, "odd": False, "layer": True}
    table = gt.routing(gt.soap(0.1, matrices=choices), params)
    rotated = [path for path, x in table.items() if x.step != "Adam"]
    assert rotated == ["['head']", "['layer']['b']", "['layer']['w']"]


def test_routing_rejects_other_optimizers():
    for tx in gt.adam(0.1), optax.chain(gt.muon(0.1)):
        with pytest.raises(TypeError, match="gt.muon or gt.soap"):
            gt.routing(tx, jnp.ones((2, 2)))


def make_spectral_descent(rate):
    def select_norms(params):
        return jax.tree.map(lambda x: gt.norms.Spectral() if x.ndim > 1 else gt.norms.L2(), params)

    return gt.steepest_descent(rate, select_norms, normalize=True)


@pytest.mark.parametrize("make", [gt.muon, gt.soap, make_spectral_descent])
def test_a_stack_is_updated_like_separate_layers(make):
    rng, tx = np.random.default_rng(0), make(1.0)
    shapes = {"scale": (4,), "query": (4, 2, 2), "kernel": (4, 4)}
    shrinking = 0.1 ** np.arange(4)
    gradients = {
        name: np.float32(np.einsum("tl...,l->tl...", rng.normal(size=(5, 4, *shape)), shrinking))
        for name, shape in shapes.items()
    }

    def compute_updates(gradients):
        state = tx.init(jax.tree.map(lambda g: g[0], gradients))
        return jax.lax.scan(lambda state, g: tx.update(g, state)[::-1], state, gradients)[1]

    stacked_updates, per_layer_updates = (
        jax.jit(compute_updates)(gradients),
        jax.jit(jax.vmap(compute_updates, 1, 1))(gradients),
    )
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-3), stacked_updates, per_layer_updates)


def test_diagnose_measures_muons_geometry():
    rng = np.random.default_rng(0)
    shapes = {"embedding": (5, 3), "layers": {"kernel": (2, 3, 3), "scale": (2, 3)}}
    params = jax.tree.map(
        lambda x: np.float32(rng.normal(size=x.shape)), make_abstract_tree(shapes)
    )
    actual = gt.diagnose(lambda p: optax.tree.norm(p, squared=True) / 2, params)
    entries = abs(params["embedding"]).sum() + abs(params["layers"]["scale"]).sum()
    nuclear = np.linalg.svdvals(params["layers"]["kernel"]).sum()
    assert_allclose(actual.norms["Spectral"].dual, entries + nuclear, rtol=1e-5)


def stack_shapes(params, count):
    return jax.eval_shape(lambda x: jax.tree.map(lambda y: jnp.stack([y] * count), x), params)


def list_soap_leaves(params):
    table = gt.routing(gt.soap(0.1), params)
    return [path for path, route in table.items() if route.step != "Adam"]


class Snake(eqx.Module):
    frequency: jax.Array

    def __call__(self, x):
        return x + jnp.sin(self.frequency * x) ** 2


@pytest.mark.parametrize("count", [None, 2, 5])
@pytest.mark.parametrize("activation", [eqx.nn.PReLU(), Snake(jnp.ones(()))], ids=type)
def test_the_parameters_of_an_activation_follow_adam(activation, count):
    model = eqx.nn.MLP(3, 4, 5, 2, activation, activation, key=KEY)
    params = stack_shapes(model, count) if count else model
    sides = (5, 3), (5, 5), (4, 5)
    assert get_matrix_shapes(params) == {
        f"layers {i} weight": (count or 1, *x) for i, x in enumerate(sides)
    }
    assert list_soap_leaves(params) == [f".layers[{i}].weight" for i in range(3)]


def test_stacked_slopes_follow_adam():
    params = make_abstract_tree(
        {"PReLU_0": {"negative_slope": (4, 8)}, "prelu": {"weight": (5, 8)}}
    )
    assert get_matrix_shapes(params) == {} and list_soap_leaves(params) == []


@pytest.mark.parametrize(
    "name, shape, bias, expected",
    [
        ("patch_embedding.weight", (64, 3, 14, 14), None, (64, 588)),
        ("conv1.weight", (8, 3, 14, 14), None, (8, 588)),
        ("conv1", (64, 3, 14, 14), None, (64, 588)),
        ("conv1", (5, 5, 2, 6), None, (50, 6)),
        ("conv1.weight", (3, 3, 16, 32), None, (144, 32)),
        ("conv1.kernel", (14, 14, 3, 64), None, (588, 64)),
        ("conv1.kernel", (5, 3, 4, 4), None, (60, 4)),
        # The bias fits both ends.
        ("conv1.w", (3, 16, 3, 3), 3, (3, 144)),
        ("conv1.weight", (3, 3, 16, 3), 3, (144, 3)),
        # Transposed convolutions of Flax, Haiku and PyTorch.
        ("up.kernel", (4, 4, 7, 6), 7, (96, 7)),
        ("up.kernel", (3, 3, 3, 6), 3, (54, 3)),
        ("out.kernel", (2, 4, 8), 4, (16, 4)),
        ("conv2_d_transpose.w", (3, 3, 7, 6), 7, (54, 7)),
        ("up.weight", (16, 7, 4, 4), 7, (256, 7)),
    ],
)
def test_a_convolution_is_split_at_its_outputs(name, shape, bias, expected):
    shapes = {name: shape, "norm.bias": (9,)}
    if bias:
        shapes[f"{name.split('.')[0]}.bias"] = (bias,)
    assert list(get_matrix_shapes(make_abstract_tree(shapes)).values()) == [(1, *expected)]


@pytest.mark.parametrize(
    "name, shape",
    [
        ("weight", (3, 3, 16, 16)),
        ("weight", (8, 4, 31)),
        ("kernel", (64, 3, 14, 14)),
        ("weight", (3, 3, 1, 7)),
        ("w", (7, 7, 3, 3)),
        ("w", (31, 8, 8)),
    ],
)
def test_a_convolution_whose_name_contradicts_its_shape_is_an_error(name, shape):
    params = make_abstract_tree({"conv": {name: shape}, "norm": {"bias": (9,)}})
    with pytest.raises(ValueError, match=rf"\['conv'\]\['{name}'\].*MatrixAxes\(0, .*matrices="):
        gt.muon(0.1).init(params)


@pytest.mark.parametrize("count", [None, 3, 4])
@pytest.mark.parametrize("output_count", [3, 7])
def test_a_transposed_nnx_kernel(output_count, count):
    layer = nnx.ConvTranspose(6, output_count, (3, 3), transpose_kernel=True, rngs=nnx.Rngs(0))
    params = stack_shapes(nnx.state(layer), count) if count else nnx.state(layer)
    assert get_matrix_shapes(params) == {"kernel": (count or 1, 54, output_count)}


def test_an_nnx_module_declares_its_transposed_kernel():
    layer = nnx.ConvTranspose(6, 7, 3, use_bias=False, transpose_kernel=True, rngs=nnx.Rngs(0))
    assert get_matrix_shapes(layer) == {"kernel": (1, 18, 7)}


@pytest.mark.parametrize(
    "shapes",
    [
        {"layers": {"mixer": {"kernel": (6, 4, 1, 16), "bias": (6, 16)}}},
        {"layers": {"mixer": {"kernel": (6, 4, 1, 16)}, "scale": (6, 16)}},
        {"layers": {"Conv_0": {"kernel": (6, 3, 3, 1, 16)}}},
        {"layers": {"conv1d": {"weight": (6, 16, 1, 4), "bias": (6, 16)}}},
        {"layers": {"conv": (6, 4, 16), "scale": (6, 16)}},
        {"layers": {"filter": (6, 16, 4), "scale": (6, 16)}},
        {"conv_1d": {"w": (4, 16), "b": (16,)}},
        {"dwconv": {"weight": (16, 1, 7, 7)}},
        {"depthwise_conv": (6, 31, 16)},
        {"Conv_1": {"kernel": (3, 3, 1, 16)}, "Conv_3": {"kernel": (3, 3, 1, 32)}},
    ],
    ids=str,
)
def test_depthwise_filters_follow_adam(shapes):
    assert (
        get_matrix_shapes(make_abstract_tree(shapes)) == {}
        and list_soap_leaves(make_abstract_tree(shapes)) == []
    )


@pytest.mark.parametrize("count", [None, 3])
def test_equinox_groups_distinguish_a_depthwise_filter_from_an_input_layer(count):
    layers = [eqx.nn.Conv2d(1, 8, 3, key=KEY), eqx.nn.Conv2d(8, 8, 3, groups=8, key=KEY)]
    params = stack_shapes(layers, count) if count else layers
    assert get_matrix_shapes(params) == {"0 weight": (count or 1, 8, 9)}


def test_kernels_that_resemble_depthwise_filters_are_matrices():
    shapes = {
        "k": {"kernel": (24, 1, 4)},
        "v": {"kernel": (24, 1, 4)},
        "GraphConv_0": {"kernel": (16, 7)},
        "Conv1D_0": {"kernel": (16, 48)},
        "Conv_0": {"kernel": (1, 1, 4, 16)},
        "Conv_1": {"kernel": (3, 1, 4, 16)},
        "Conv_2": {"kernel": (3, 3, 1, 16)},
    }
    assert len(get_matrix_shapes(make_abstract_tree(shapes))) == len(shapes)


def test_the_spectral_step_normalizes_each_depthwise_channel():
    gradient = np.random.default_rng(0).normal(size=(2, 3, 1, 4))
    grads = {"layers": {"conv": {"kernel": np.float32(gradient)}}}
    tx = gt.steepest_descent(1.0, gt.norms.Spectral(), normalize=True)
    (update,) = jax.tree.leaves(tx.update(grads, tx.init(grads))[0])
    assert_allclose(update, -gradient / np.linalg.norm(gradient, axis=1, keepdims=True), atol=1e-5)
