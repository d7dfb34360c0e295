"""Fine-tuning the top layer of the pretrained all-MiniLM-L6-v2 to tell a sentence's sentiment."""

from pathlib import Path

import jax
import numpy as np

from benchmarks import workloads

MODEL, LAYERS, HEADS, TOKENS = "sentence-transformers/all-MiniLM-L6-v2", 6, 12, 16


def normalised(params, name, x):
    return jax.nn.standardize(x, epsilon=1e-12) * params[f"{name}.weight"] + params[f"{name}.bias"]


def layer(params, x, present):
    def linear(name, x):
        return x @ params[f"{name}.weight"].T + params[f"{name}.bias"]

    q, k, v = (
        linear(f"attention.self.{name}", x).reshape(*present.shape, HEADS, -1)
        for name in ("query", "key", "value")
    )
    attended = jax.nn.dot_product_attention(q, k, v, mask=present[:, None, None]).reshape(x.shape)
    x = normalised(
        params, "attention.output.LayerNorm", x + linear("attention.output.dense", attended)
    )
    hidden = jax.nn.gelu(linear("intermediate.dense", x), approximate=False)
    return normalised(params, "output.LayerNorm", x + linear("output.dense", hidden))


def minilm(data: Path):
    """The frozen layers' outputs are worked out once, so that each step runs only the top one."""
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file
    from tokenizers import Tokenizer

    stored = load_file(hf_hub_download(MODEL, "model.safetensors"))
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile()
    texts, labels = workloads.labelled_sentences(data)
    ids = np.array([[*tokenizer.encode(text).ids, *[0] * TOKENS][:TOKENS] for text in texts])

    def part(prefix):
        return {k.removeprefix(prefix): x for k, x in stored.items() if k.startswith(prefix)}

    tables = part("embeddings.")
    x = tables["word_embeddings.weight"][ids] + tables["position_embeddings.weight"][:TOKENS]
    x = normalised(tables, "LayerNorm", x + tables["token_type_embeddings.weight"][0])
    for i in range(LAYERS - 1):
        x = jax.jit(layer)(part(f"encoder.layer.{i}."), x, ids > 0)
    x = np.where((ids > 0)[..., None], x, 0)

    def init(key):
        head = 0.02 * jax.random.normal(key, (2, x.shape[-1]))
        return part(f"encoder.layer.{LAYERS - 1}.") | {"classifier.weight": head}

    def apply(params, x):
        present = (x != 0).any(-1)
        pooled = layer(params, x, present).mean(1, where=present[..., None])
        return pooled @ params["classifier.weight"].T

    held_out = workloads.a_fifth_of(len(ids))
    return workloads.classification(init, apply, x, np.int32(labels), held_out, 16)
