"""Which annotations make a rule's field static."""

import enum
from collections.abc import Sequence
from typing import Annotated, Final, Literal, NewType, Optional

import jax
import numpy as np
import pytest

import gradtransforms as gt

type Count = int
type Rate = float
type OptionalCount = Count | None
type Maybe[T] = T | None
type Pair[T] = tuple[T, T]
type First[T, U] = T
type Many[*Ts] = tuple[*Ts]
type Nested = int | tuple[Nested, ...]
Rank = NewType("Rank", int)
Weight = NewType("Weight", float)
PlainAlias = int


class Level(enum.IntEnum):
    THREE = 3


def define_rule(annotation, update=lambda self, g, t: (g, ())):
    namespace = {"__annotations__": {"n": annotation}, "update": update, "__module__": __name__}
    return type("Repeated", (gt.Rule,), namespace)


def repeat_gradient(self, g, t):
    count = self.n[0] if isinstance(self.n, tuple) else self.n
    return sum(g for _ in range(count)), ()


def compute_update(rule):
    tx = gt.link(rule)
    return tx.update(2.0, tx.init(0.0))[0]


@pytest.mark.parametrize(
    "annotation, value",
    [
        *[
            (annotation, 3)
            for annotation in (
                Count, OptionalCount, Count | Rank, Maybe[int], Maybe[Maybe[Count]], Nested,
                First[int, float], Rank, Annotated[int, "a float"], Annotated[Count, 0.5],
                Final[int], Final[Count], Literal[2, 3], Optional["Count"], np.int32,  # noqa: UP045
                "Count", "PlainAlias", "Maybe[Rank]", "Final[Count]", "Annotated[int, 'x']",
                "Union[int, None]",
            )
        ],
        *[(x, (3, 1)) for x in (Pair[int], Many[int, Count], tuple[Count, ...], Sequence[Rank])],
        (list[int], [3, 1]),
        (Level, Level.THREE),
    ],
    ids=str,
)  # fmt: skip
def test_an_integer_field_is_static(annotation, value):
    assert compute_update(define_rule(annotation, repeat_gradient)(value)) == 6


@pytest.mark.parametrize(
    "annotation",
    [
        Rate, Weight, Count | Rate, Maybe[float], First[float, int], Maybe, Annotated[float, int],
        Final[float], Final, jax.Array, "Rate", "Undefined | float", "undefined.Array",
        "Undefined[int]", "a rate",
    ],
    ids=str,
)  # fmt: skip
def test_a_real_field_is_traced(annotation):
    rule_type = define_rule(annotation, lambda self, g, t: (self.n * g, ()))
    assert jax.grad(lambda n: compute_update(rule_type(n)))(0.5) == 2


def test_an_unresolved_annotation_of_an_integer_is_an_error():
    with pytest.raises(TypeError, match=r"Repeated\.n.*'Undefined'.*`int`.*`float`"):
        gt.link(define_rule("Undefined | None")(3))


def test_an_inherited_annotation_is_resolved_in_its_own_module():
    subclass = type("Child", (define_rule("Count", repeat_gradient),), {"__module__": "enum"})
    assert compute_update(subclass(3)) == 6


def test_deferred_annotations_may_name_later_definitions():
    class Repeated(gt.Rule):
        n: LocalCount  # noqa: F821
        unused: tuple[LocalCount, ...] | Undefined = None  # noqa: F821
        update = repeat_gradient

    type LocalCount = int  # noqa: F841
    assert compute_update(Repeated(3)) == 6
