"""Names for users' objects that stay the same from one process to the next."""

import functools
import re
from typing import Any


def get_stable_name(value: Any) -> str:
    if isinstance(value, functools.partial):
        keywords = [f"{name}={get_stable_name(x)}" for name, x in value.keywords.items()]
        arguments = ", ".join([*map(get_stable_name, value.args), *keywords])
        return f"{get_stable_name(value.func)}({arguments})"
    if isinstance(value, str):
        return value
    return getattr(value, "__name__", None) or re.sub(r" at 0x\w+", "", repr(value))


def to_json_value(value: Any) -> Any:
    """Return `value` if JSON can represent it, or else its stable name."""
    if type(value) in (tuple, list):
        return list(map(to_json_value, value))
    is_primitive = value is None or isinstance(value, str | int | float)
    return value if is_primitive else get_stable_name(value)


def from_json_value(value: Any) -> Any:
    return tuple(map(from_json_value, value)) if isinstance(value, list) else value


def format_value(value: Any) -> str:
    """Format a value for a table or a legend, on one line."""
    text = f"{value:.4g}" if isinstance(value, float) else get_stable_name(value)
    return text if text.isprintable() else repr(text)
