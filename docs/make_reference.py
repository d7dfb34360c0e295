"""Write reference.md from the docstrings: `python docs/make_reference.py`."""

import inspect
import re
from pathlib import Path

import gradtransforms as gt

PAGE = Path(__file__).with_name("reference.md")
SECTIONS = {
    "Optimizers": "sgd adagrad rmsprop adam adamw sign_sgd lion muon soap steepest_descent",
    "Links and schedules": "trace scale_by_rss scale_by_rms scale_by_adam warmup_cosine "
    "warmup_stable_decay",
    "Sweeps": "Task Algorithm minibatches tune grid sweep Result load record_path plot_paths",
    "Geometry": " ".join(f"norms.{name}" for name in gt.norms.__all__)
    + " MatrixAxes routing smoothness diagnose Diagnosis",
    "Sparse rows": "SparseRows sparse_value_and_grad apply_updates clip_by_global_norm densify",
    "Writing an optimizer": "Rule Decay Root optimizer link Transformation",
    "State": "convert_state weights_to_evaluate",
    "Problems": " ".join(f"problems.{name}" for name in gt.problems.__all__),
}
HEAD = """# Reference

Every public name, from its docstring. The examples assume:

```python
import jax
import jax.numpy as jnp
import numpy as np
import optax

import gradtransforms as gt
```
"""


def format_signature(function):
    found = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for name, p in found.parameters.items() if name != "self"]
    return str(found.replace(parameters=bare, return_annotation=found.empty))


def format_paragraph(text):
    if text.startswith(">>>"):
        return f"```pycon\n{text}\n```"
    if text.startswith(("Args:", "Attributes:")):
        return re.sub(r"^    (\w+):", r"- `\1`:", text.partition("\n")[2], flags=re.M).replace(
            " " * 8, "  "
        )
    if text.startswith("Returns:"):
        return " ".join(text.split())
    return re.sub(r"(?<=‖)\*", r"\\*", text)


def iter_members(kind):
    for name, member in vars(kind).items():
        if (
            not name.startswith("_")
            and isinstance(member, property | classmethod | type(iter_members))
            and member.__doc__
        ):
            call = "" if isinstance(member, property) else format_signature(getattr(kind, name))
            yield f"- `.{name}{call}`: {format_paragraph(' '.join(member.__doc__.split()))}"


def format_entry(name):
    value = eval(f"gt.{name}")
    call = (
        ""
        if name in ("Result", "Diagnosis", "Transformation", "Decay", "Root")
        else format_signature(value)
    )
    source = f"{value.__module__.replace('.', '/')}.py"
    parts = [f"### {name}", f"`gt.{name}{call}` ([source](../{source}))"]
    parts += map(format_paragraph, inspect.getdoc(value).split("\n\n"))
    parts += ["\n".join(iter_members(value))] if inspect.isclass(value) else []
    return "\n\n".join(filter(None, parts))


def build_page():
    parts = [HEAD.rstrip()]
    for title, names in SECTIONS.items():
        parts += [f"## {title}", *map(format_entry, names.split())]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(build_page(), encoding="utf-8")
