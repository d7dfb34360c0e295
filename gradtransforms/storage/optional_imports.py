"""Imports an optional dependency when it is first needed."""

import importlib
from types import ModuleType


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"This needs {module.partition('.')[0]}, which comes with gradtransforms' `{extra}` "
            f'extra. In a checkout, run: pip install ".[{extra}]"'
        ) from error
