"""Deciding from a dataclass field's annotation whether the field is static or may be traced."""

import builtins
import dataclasses
import enum
import numbers
import sys
import types
import typing
from collections.abc import Mapping, Sequence
from typing import NamedTuple

_STATIC_TYPES = (numbers.Integral, str, enum.Enum)
_TRANSPARENT_ORIGINS = (typing.Union, types.UnionType, typing.Final, typing.Unpack)
_SEQUENCE_ORIGINS = (tuple, list, Sequence)


class FieldInfo(NamedTuple):
    is_static: bool
    unresolved_name: str | None = None
    """An undefined name in the annotation on which `is_static` depends."""


_field_cache: dict[type, Mapping[str, FieldInfo]] = {}


class _UnresolvedName(type):
    """Its instances replace undefined names, such as those imported under `TYPE_CHECKING`."""

    def __getitem__(cls, _: object) -> type:
        return cls

    def __getattr__(cls, name: str) -> type:
        if name.startswith("_"):
            raise AttributeError(name)
        return cls


def classify_fields(cls: type) -> Mapping[str, FieldInfo]:
    """Classify each field. Call it at first use, since an annotation may name a later alias."""
    if cls not in _field_cache:
        _field_cache[cls] = {x.name: _classify_field(cls, x) for x in dataclasses.fields(cls)}
    return _field_cache[cls]


def _classify_field(cls: type, field: dataclasses.Field[object]) -> FieldInfo:
    if field.metadata.get("static"):
        return FieldInfo(True)
    owner = next(
        base
        for base in reversed(cls.__mro__)
        if vars(base).get("__dataclass_fields__", {}).get(field.name) is field
    )
    namespace = dict(getattr(sys.modules.get(owner.__module__), "__dict__", {}))
    namespace |= {x.__name__: x for x in owner.__type_params__}
    # Class attributes may be aliases, but the default of a field must not shadow a type.
    field_names = {x.name for x in dataclasses.fields(owner)}
    namespace |= {name: x for name, x in vars(owner).items() if name not in field_names}

    members = _expand_annotation(field.type, namespace, {}, ())
    unresolved = [x.__name__ for x in members if isinstance(x, _UnresolvedName)]
    resolved = [x for x in members if not isinstance(x, _UnresolvedName)]
    if not all(isinstance(x, type) and issubclass(x, _STATIC_TYPES) for x in resolved):
        return FieldInfo(False)
    return FieldInfo(False, unresolved[0]) if unresolved else FieldInfo(bool(resolved))


def _expand_annotation(
    annotation: object,
    namespace: dict[str, object],
    bindings: Mapping[object, list[object]],
    enclosing_aliases: tuple[object, ...],
) -> list[object]:
    """Return the types other than None that a value, or an item of a sequence, may have.

    `bindings` maps the type parameters of the enclosing alias to their expanded arguments.
    """

    def expand_all(*annotations: object) -> list[object]:
        return [
            member
            for x in annotations
            for member in _expand_annotation(x, namespace, bindings, enclosing_aliases)
        ]

    if isinstance(annotation, str | typing.ForwardRef):
        annotation = _evaluate_reference(annotation, namespace)
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    alias = origin or annotation
    if annotation is None or annotation is types.NoneType or annotation is Ellipsis:
        return []
    if origin is typing.Literal:
        return [str]  # an enumeration of constants is static, whatever their type
    if origin is typing.Annotated:
        return expand_all(arguments[0])
    if arguments and origin in (*_TRANSPARENT_ORIGINS, *_SEQUENCE_ORIGINS):
        return expand_all(*arguments)
    if isinstance(annotation, typing.NewType):
        return expand_all(annotation.__supertype__)
    if isinstance(annotation, typing.TypeVar | typing.TypeVarTuple) and annotation in bindings:
        return bindings[annotation]
    if isinstance(annotation, typing.TypeVar):
        return expand_all(*annotation.__constraints__ or [annotation.__bound__ or object])
    if not isinstance(alias, typing.TypeAliasType):
        return [annotation]

    if alias in enclosing_aliases:  # a recursive alias adds only its arguments
        return expand_all(*arguments)
    try:
        value = alias.__value__
    except NameError as error:
        return [_UnresolvedName(str(error.name), (), {})]
    parameters = alias.__type_params__
    alias_bindings: dict[object, list[object]] = {
        parameter: expand_all(argument)
        if len(parameters) == len(arguments)
        else expand_all(*arguments)
        for parameter, argument in zip(parameters, arguments)
    }
    return _expand_annotation(value, namespace, alias_bindings, (*enclosing_aliases, alias))


def _evaluate_reference(reference: str | typing.ForwardRef, namespace: dict[str, object]) -> object:
    """Evaluate one annotation, so that an undefined name in another field's has no effect."""
    holder = type("Holder", (), {"__annotations__": {"field": reference}})
    names = dict(namespace)
    while True:
        try:
            return typing.get_type_hints(holder, names, names)["field"]
        except NameError as error:
            name = str(error.name)
            if name in names or hasattr(builtins, name):
                return _UnresolvedName(name, (), {})
            names[name] = getattr(typing, name, None) or _UnresolvedName(name, (), {})
        except (SyntaxError, TypeError, AttributeError):  # the string is not a type expression
            return _UnresolvedName(str(reference), (), {})
