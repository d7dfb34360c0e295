"""Calls the user's functions with the arguments that they name."""

import functools
import inspect
import warnings
from collections.abc import Callable, Collection, Sequence
from typing import Any

from gradtransforms.training.hyperparams import Hyperparams, select_names

_RESERVED = ("key", "state")
"""No hyperparameter has these names. Other supplied names yield to a column or a default."""
_ARGUMENT_ORDER_HINT = (
    " It takes the parameters, then the whole batch as one argument. After those, a random key "
    "must be called `key`, and model state `state`."
)


def find_bound_keywords(function: Callable[..., Any]) -> set[str]:
    """Return the arguments that `functools.partial` binds, also under a wrapper such as `jit`."""
    function = inspect.unwrap(function, stop=lambda x: isinstance(x, functools.partial))
    if not isinstance(function, functools.partial):
        return set()
    return function.keywords.keys() | find_bound_keywords(function.func)


class UserFunction:
    """A function with `positional` arguments, which may name hyperparameters and `suppliable`."""

    def __init__(
        self,
        role: str,
        function: Callable[..., Any],
        positional: Sequence[str] = (),
        suppliable: Collection[str] = (),
    ) -> None:
        self.role, self._function = role, function
        try:
            signature = inspect.signature(function)
            self.positional = list(signature.bind_partial(*positional).arguments)
        except TypeError as error:
            form = f"{role}({', '.join(positional or ['**hyperparams'])})"
            raise TypeError(f"{role} must be a function of the form {form}: {error}") from None
        self.bound = find_bound_keywords(function)
        rest = [
            p for k, p in signature.parameters.items() if k not in [*self.positional, *self.bound]
        ]
        named = [p for p in rest if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        self.names = [p.name for p in named]
        self.required = [p.name for p in named if p.default is p.empty]
        self.has_var_keywords = any(p.kind == p.VAR_KEYWORD for p in rest)

        requested = [p for p in named if p.name in suppliable]
        self.supplied = [
            p.name
            for p in requested
            if p.name in _RESERVED or p.default is p.empty or p.default is None
        ]
        self._ambiguous = [p.name for p in requested if p.name not in self.supplied]
        self.hyperparam_names = set(self.names) - set(_RESERVED)
        if "steps" not in self.supplied:
            self.hyperparam_names.discard("steps")

    def __call__(self, *positional: Any, hyperparams: Hyperparams, **supplied: Any) -> Any:
        if self.role != "optimizer":
            hyperparams = select_names(hyperparams, self.hyperparam_names)
        return self._function(*positional, **select_names(supplied, self.supplied) | hyperparams)

    def check_arguments(self, columns: Collection[str]) -> None:
        if missing := [name for name in self.required if name not in [*columns, *self.supplied]]:
            hint = _ARGUMENT_ORDER_HINT * (self.role == "loss")
            raise TypeError(f"{self.role} needs `{missing[0]}`, which trials lacks.{hint}")
        for name in self._ambiguous:
            if name not in columns:
                warnings.warn(
                    f"{self.role} keeps its default for `{name}`. To be given the sweep's, remove "
                    "the default. To keep it without this warning, bind it with functools.partial.",
                    stacklevel=1,
                )


def route_hyperparams(
    columns: Collection[str],
    functions: Sequence[UserFunction],
    source_names: Collection[str],
    optimizer: UserFunction | None = None,
) -> tuple[set[str], set[str]]:
    """Return the columns for `functions` or the data source, and those for `optimizer`."""
    to_functions, to_optimizer = set(), set()
    for name in columns:
        users = [function for function in functions if name in function.hyperparam_names]
        if users or name in source_names:
            to_functions.add(name)
            if optimizer and name in optimizer.names:
                _assert_shared_explicitly(name, optimizer, users, name in source_names)
                to_optimizer.add(name)
        elif optimizer and (
            name in optimizer.names or (optimizer.has_var_keywords and name not in optimizer.bound)
        ):
            to_optimizer.add(name)
        else:
            raise TypeError(_describe_unknown_name(name, functions, source_names, optimizer))
    for function in filter(None, [optimizer, *functions]):
        function.check_arguments(columns)
    return to_functions, to_optimizer


def _assert_shared_explicitly(
    name: str, optimizer: UserFunction, users: list[UserFunction], is_for_data: bool
) -> None:
    """Raise unless both sides require `name`. With a default, it may mean two different things."""
    if name in optimizer.required and (is_for_data or any(name in x.required for x in users)):
        return
    roles = " and ".join(x.role for x in users) or "data"
    raise ValueError(
        f"Both the optimizer and the task take `{name}`: it is an argument of optimizer and of "
        f"{roles}, and has a default. To give it to both, remove the defaults. To give it to one, "
        f"bind the other's with functools.partial(function, {name}=...), or rename it."
    )


def _describe_unknown_name(
    name: str,
    functions: Sequence[UserFunction],
    source_names: Collection[str],
    optimizer: UserFunction | None,
) -> str:
    if roles := [x.role for x in filter(None, [optimizer, *functions]) if name in x.bound]:
        return (
            f"`{name}` is a hyperparameter, but {' and '.join(roles)} has it bound by "
            "functools.partial, and no other function takes it. Remove one or the other."
        )
    known = set(source_names).union(*(function.hyperparam_names for function in functions))
    owner = "The algorithm"
    if optimizer:
        owner = f"The optimizer takes {', '.join(optimizer.names) or 'none'}; the task"
    return f"Unknown hyperparameter `{name}`. {owner} takes {', '.join(sorted(known)) or 'none'}."
