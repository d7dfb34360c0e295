"""Moving averages and division by a root mean square, accurate at the limits of float32."""

import functools

import jax
import jax.numpy as jnp

from gradtransforms.core import validation
from gradtransforms.core.pytree_dataclass import PyTreeDataclass
from gradtransforms.core.validation import Scalar


class Decay(PyTreeDataclass):
    """The decay rate β of a moving average. Build it with `Decay.of`.

    It stores 1 − β, because float32 keeps seven digits of 1e-7 but only one of them in 0.9999999.
    """

    complement: Scalar

    @classmethod
    def of(cls, name: str, beta: Scalar) -> "Decay":
        """Check that the hyperparameter `name` is in [0, 1), and wrap it."""
        complement = 1 - validation.validate_unit_interval(name, beta)
        if isinstance(complement, jax.core.Tracer):
            complement = jnp.where(complement == 0, 2.0**-25, complement)
        return cls(complement)

    def fade(self, old: jax.Array) -> jax.Array:
        """β·old."""
        return old - self.complement * old

    def average(self, old: jax.Array, new: jax.Array) -> jax.Array:
        """β·old + (1 − β)·new."""
        return self.fade(old) + self.complement * new

    def weighted_square(self, new: jax.Array) -> jax.Array:
        """(1 − β)·|new|², scaled before squaring so that it overflows only if the result does."""
        return (self.complement * new * new.conj()).real

    def average_square(self, old: jax.Array, new: jax.Array) -> jax.Array:
        """β·old + (1 − β)·|new|²."""
        return self.fade(old) + self.weighted_square(new)

    def mass(self, t: jax.Array) -> jax.Array:
        """1 − βᵗ: the total weight that an average has given to its first t terms."""
        is_beta_zero = self.complement == 1  # the logarithm below has no derivative there
        log_beta = jnp.log1p(-jnp.where(is_beta_zero, 0.5, self.complement))
        return jnp.where(
            is_beta_zero, jnp.where(t == 1, self.complement, 1), -jnp.expm1(t * log_beta)
        )


def square_magnitude(x: jax.Array) -> jax.Array:
    """Return |x|², which is real also for complex x."""
    return (x * x.conj()).real


class Root(PyTreeDataclass):
    """The denominator √(s + eps_root) + eps of the adaptive rules. Build it with `Root.of`."""

    eps: Scalar
    eps_root: Scalar | None
    may_vanish: bool

    @classmethod
    def of(cls, eps: Scalar, eps_root: Scalar = 0.0) -> "Root":
        """Check that both are non-negative, and wrap them."""
        eps = validation.validate_non_negative("eps", eps)
        eps_root = validation.validate_non_negative("eps_root", eps_root)
        is_eps_normal = isinstance(eps, float) and eps >= 1e-15
        return cls(eps, validation.drop_if_zero(eps_root), not is_eps_normal)

    def scaled(self, mass: Scalar) -> "Root":
        """The denominator for `mass`·s, which is √mass times this one's for s."""
        eps_root = None if self.eps_root is None else self.eps_root * mass
        return Root(self.eps * jnp.sqrt(mass), eps_root, self.may_vanish)

    def divide(self, x: jax.Array, s: jax.Array) -> jax.Array:
        """x over the denominator: 0 for 0/0, and NaN, not a silent 0, where s has overflowed."""
        s = jnp.real(s)  # a slot is initialized as complex if its parameter is
        s = s if self.eps_root is None else s + self.eps_root
        return _divide_by_root(self.may_vanish, x, s, self.eps)


def _compute_denominator(may_vanish: bool, x: jax.Array, root: jax.Array, eps: Scalar) -> jax.Array:
    denominator = root + eps
    if not may_vanish:
        return denominator
    # Where s has underflowed, |x| is the best estimate of √s.
    tiny = float(jnp.finfo(root.dtype).tiny)
    return jnp.maximum(denominator, jnp.clip(abs(x), tiny, tiny**0.5))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _divide_by_root(may_vanish: bool, x: jax.Array, s: jax.Array, eps: Scalar) -> jax.Array:
    with jax.numpy_dtype_promotion("standard"):
        root = jnp.sqrt(s) + 0 * s  # 0·s is NaN where s is infinite
        return x / _compute_denominator(may_vanish, x, root, eps)


@_divide_by_root.defjvp
def _compute_division_jvp(
    may_vanish: bool, primals: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]
) -> tuple[jax.Array, jax.Array]:
    # √s has an infinite derivative at 0, but there it is multiplied by x = 0.
    (x, s, eps), (dx, ds, deps) = primals, tangents
    with jax.numpy_dtype_promotion("standard"):
        ratio = _divide_by_root(may_vanish, x, s, eps)
        safe_root = jnp.sqrt(jnp.where(s > 0, s, 1))  # keeps the second derivative finite
        root, root_derivative = jnp.where(s > 0, safe_root, 0), jnp.where(s > 0, 0.5 / safe_root, 0)
        is_nonzero = (s > 0) | (eps > 0)
        denominator = jnp.where(is_nonzero, _compute_denominator(may_vanish, x, root, eps), 1)
        numerator = dx - ratio * (root_derivative * ds + deps)
        return ratio, numerator * jnp.where(is_nonzero, 1 / denominator, 0)
