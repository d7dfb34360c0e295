"""The line of Python that builds a tuned optimizer."""

import ast
import dataclasses
import functools
import inspect
import operator
import re
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import jax
import numpy as np
import optax

from gradtransforms.study.formatting import get_stable_name, to_json_value
from gradtransforms.study.state import StudyState
from gradtransforms.training.frozen_leaves import format_frozen_optimizer, freeze_leaves

SCHEDULE_DEFAULTS = {"warmup_fraction": 0.05, "decay_fraction": 0.5}
_OPERATORS = {ast.Mult: operator.mul, ast.Div: operator.truediv}


def format_trial_code(state: StudyState, trial: int, step_count: int) -> str:
    """Fill the stored template of a trial's optimizer, for a run of `step_count` steps."""
    table = state.table
    line = state.metadata.code_templates[table.trials.algorithms[trial]]
    if "<steps>" not in line and step_count != table.step_counts[trial]:
        raise ValueError(
            "The steps between this optimizer's updates vary, so its schedule fits only the "
            f"{table.step_counts[trial]} steps that it was tuned for."
        )
    defaults = SCHEDULE_DEFAULTS | {"weight_decay": 0.0}
    values = defaults | {f"tuned_{k}": x for k, x in defaults.items()} | {"steps": step_count}
    for name, value in (values | table.trials.get_hyperparams(trial)).items():
        line = line.replace(f"<{name}>", _format_hyperparam(state, name, value))
    # A trial that `extend` added may leave arguments at their defaults.
    return re.sub(r", \w+=(gt\.warmup_\w+\(<\w+>[^)]*\)|<\w+>)", "", line)


def _format_hyperparam(state: StudyState, name: str, value: Any) -> str:
    choices = (state.table.config.search or {})["settings"].get(name, [])
    codes = state.metadata.hyperparam_codes.get(name, [])
    matches = (code for x, code in zip(choices, codes) if repr(x) == repr(to_json_value(value)))
    return next(matches, repr(value))


def build_from_code(line: str, frozen_names: list[str]) -> Any:
    """Evaluate a stored line. It may call only our optimizers and schedules, and optax's."""

    def evaluate_node(node: ast.expr) -> Any:
        if isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
            operands = (float(evaluate_node(x)) for x in (node.left, node.right))
            return _OPERATORS[type(node.op)](*operands)
        if not isinstance(node, ast.Call):
            return ast.literal_eval(node)
        prefix, _, name = ast.unparse(node.func).rpartition(".")
        function: Any = getattr(_get_modules().get(prefix), name, None)
        if not getattr(function, "__module__", "").startswith(
            ("optax.", "gradtransforms.optimizers.")
        ):
            raise ValueError(name)
        keywords = {str(x.arg): evaluate_node(x.value) for x in node.keywords}
        return function(*map(evaluate_node, node.args), **keywords)

    try:
        return freeze_leaves(evaluate_node(ast.parse(line, mode="eval").body), frozen_names)
    except (SyntaxError, ValueError) as error:
        raise RuntimeError(
            "This optimizer needs a function or an object of yours, which a loaded result does not "
            f"have. Build it yourself: {format_frozen_optimizer(line, frozen_names)}"
        ) from error


def _get_modules() -> Mapping[str, ModuleType]:
    import gradtransforms as gt

    return {"gt": gt, "gt.norms": gt.norms, "optax": optax, "optax.contrib": optax.contrib}


def format_call(function: Any, arguments: list[str]) -> str:
    if not isinstance(function, functools.partial):
        return f"{format_code(function)}({', '.join(arguments)})"
    keywords = [f"{name}={format_code(x)}" for name, x in function.keywords.items()]
    return format_call(function.func, [*map(format_code, function.args), *arguments, *keywords])


def format_code(value: Any) -> str:
    """Return an expression for `value`, in terms of `gt`, `optax`, `jax` and the user's names."""
    if isinstance(value, np.generic | np.ndarray | jax.Array):
        return repr(value.item()) if not value.ndim else f"jax.numpy.array({value.tolist()})"
    if isinstance(value, np.dtype) or hasattr(value, "dtype") and isinstance(value, type):
        return repr(np.dtype(value).name)
    if type(value) is dict:
        return "{" + ", ".join(f"{key!r}: {format_code(x)}" for key, x in value.items()) + "}"
    if type(value) in (list, tuple):
        items = "".join(f"{format_code(x)}, " for x in value).rstrip()
        return f"[{items.removesuffix(',')}]" if type(value) is list else f"({items})"
    if isinstance(value, functools.partial):
        call = format_call(value, ["*args"])
        return f"(lambda *args: {call})"
    if hasattr(value, "__name__"):
        return _format_function(value)
    if dataclasses.is_dataclass(value):
        fields = [
            f"{x.name}={format_code(getattr(value, x.name))}" for x in dataclasses.fields(value)
        ]
        return format_call(type(value), fields)
    return repr(value) if value is None or isinstance(value, str | int | float) else "your_value"


def _format_function(function: Any) -> str:
    name = get_stable_name(function)
    for prefix, module in _get_modules().items():
        if getattr(module, name, None) is function:
            return f"{prefix}.{name}"
    if getattr(function, "__module__", "").startswith(("optax", "gradtransforms")):
        return "your_function"  # a wrapper that copies the name of a library's function
    return name if name.isidentifier() else _find_lambda_source(function) or "your_function"


def _find_lambda_source(function: Any) -> str | None:
    try:
        lines, _ = inspect.findsource(function)
        nodes = ast.walk(ast.parse("".join(lines)))
    except (OSError, SyntaxError, TypeError):  # it was defined interactively
        return None
    code = function.__code__
    starts = {(line, column) for line, _, column, end in code.co_positions() if end}
    for node in reversed(list(nodes)):  # inner ones first
        if isinstance(node, ast.Lambda) and node.lineno == code.co_firstlineno:
            body = node.body
            span = (body.lineno, body.col_offset), (body.end_lineno, body.end_col_offset)
            if all(span[0] <= start <= span[1] for start in starts):
                return f"({ast.unparse(node)})"
    return None
