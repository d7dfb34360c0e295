"""The tokens in the parameter names of Flax, Equinox, Haiku, PyTorch and their users."""

import re


def tokenize_name(name: str) -> tuple[str, ...]:
    """Return the lower-case words and numbers in a name such as "LayerNorm_0" or "w1"."""
    return tuple(token.lower() for token in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+", name))


def _make_token_set(tokens: str) -> frozenset[str]:
    return frozenset(tokens.split())


WEIGHT = _make_token_set("w weight weights kernel")
BIAS = _make_token_set("bias biases")
SHIFT = _make_token_set("beta offset shift")
"""These name a bias only beside a scale. Alone, "beta" may be a regression's coefficients."""
SCALE = _make_token_set("scale scales gamma gain")
SLOPE_NAMES = frozenset({("negative", "slope"), ("prelu",)})
NORM = _make_token_set("norm ln bn gn layernorm rmsnorm batchnorm groupnorm normalization")

EMBEDDING = _make_token_set("embedding embeddings embed embeds embedder emb wte wpe relative")
POSITION = _make_token_set("wpe pos position positions positional relative")
TABLE = POSITION | _make_token_set("token tokens table shared codebook")
"""These name an embedding only at the end of a name."""
HEAD = _make_token_set("head classifier logits readout unembed unembedding")

CONVOLUTION = _make_token_set("conv convolution deconv dwconv patch")
DEPTHWISE = _make_token_set("depthwise dwconv dw")
FILTER = _make_token_set("conv convolution filter filters")
"""These name a depthwise filter if the leaf has only two axes, one of which is a window."""
GRAPH = _make_token_set("graph gcn gat sage gin")
"""A graph convolution is a dense layer."""
INTO_HEADS = _make_token_set("query key value q k v wq wk wv qkv kv")
OUT_OF_HEADS = _make_token_set("out output o wo")
DENSE = _make_token_set("dense linear fc")
PROJECTION = DENSE | _make_token_set("proj projection mlp ffn up down gate wi wo")

EXPERTS = _make_token_set("expert experts moe")
LAYERS = _make_token_set("layers blocks experts stack")
MAPPED = _make_token_set("scan scanned vmap stacked ensemble")
"""Flax names a lifted module "ScanBlock_0" or "VmapDense_0"."""
