"""`bs="trunc"`: the truncated power basis of Ruppert, Wand and Carroll (2003)."""

from dataclasses import dataclass
from functools import cached_property
from math import comb
from typing import Self

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import register_dataclass

from jaxsmooth.core.bases.base import BasisOptions
from jaxsmooth.core.bases.bspline import BSplineBasis, interpolate_quantiles
from jaxsmooth.core.numerics.pytrees import AnyArray


@register_dataclass
@dataclass(frozen=True, eq=False)
class TruncatedPowerBasis(BSplineBasis):
    """f(x) = Σⱼ βⱼxʲ + Σₖ uₖ(x − κₖ)₊ᵈ with the penalty ‖u‖², reported as lme would.

    The field `knots` is the interior knots κ between two endpoints that cover the data. The space
    of functions does not depend on the endpoints.
    """

    name = "trunc"
    default_degree = 1
    reports_intercept = True
    reports_ml_scale = True
    has_stable_coefficients = False

    @classmethod
    def check_options(cls, options: BasisOptions) -> None:
        label = options.label
        cls.resolve_degree(options.degree, f"{label}: ")
        if options.is_margin:
            raise ValueError(f"{label}: a margin's bs cannot be {cls.name!r}; use the default")
        if options.n_knots is not None and (options.k is not None or options.knots is not None):
            raise ValueError(f"{label}: specify only one of k, n_knots and knots")

    @classmethod
    def from_knots(cls, knots: AnyArray, degree: int | None, x: AnyArray) -> Self:
        degree = cls.resolve_degree(degree)
        cls._check_knot_count(knots, degree)
        low, high = jnp.minimum(jnp.min(x), knots[0]), jnp.maximum(jnp.max(x), knots[-1])
        padding = jnp.where(high > low, (high - low) / 1000, 1)
        endpoints = lax.stop_gradient(jnp.stack([low - padding, high + padding]))
        return cls(degree, jnp.concatenate([endpoints[:1], knots, endpoints[1:]]))

    @classmethod
    def _get_min_k(cls, degree: int) -> int:
        return degree + 2

    @classmethod
    def _get_min_knot_count(cls, degree: int) -> int:
        return 1

    @classmethod
    def _get_requested_k(cls, options: BasisOptions) -> int | None:
        if options.n_knots is None:
            return options.k
        return options.n_knots + cls.resolve_degree(options.degree) + 1

    @classmethod
    def _get_default_k(cls, degree: int, interior_knot_count: int, lower_bound: int) -> int:
        return interior_knot_count + degree + 1

    @classmethod
    def _has_polynomial_null_space(cls, degree: int) -> bool:
        return degree > 1

    @classmethod
    def _compute_knots(cls, degree: int, k: int, distinct: np.ndarray) -> np.ndarray:
        count = k - degree - 1
        knots = interpolate_quantiles(distinct, np.arange(2, count + 2) / (count + 2))
        return cls._complete_knots(knots, distinct)

    @classmethod
    def _complete_knots(cls, knots: np.ndarray, distinct: np.ndarray) -> np.ndarray:
        padding = (distinct[-1] - distinct[0]) / 1000
        low = distinct[0] if distinct[0] < knots[0] else knots[0] - padding
        high = distinct[-1] if distinct[-1] > knots[-1] else knots[-1] + padding
        return np.concatenate([[low], knots, [high]])

    @cached_property
    def _knot_sequence(self) -> AnyArray:
        count = len(self.knots)
        return self.knots[np.arange(-self.degree, count + self.degree).clip(0, count - 1)]

    @cached_property
    def penalty_roots(self) -> tuple[AnyArray, ...]:
        xp = self.knots.__array_namespace__()
        return (xp.diff(self._taylor_coefficients[:, -1], axis=0),)

    @cached_property
    def null_space(self) -> AnyArray:
        return self._compute_monomial_coefficients()

    @cached_property
    def coefficient_map(self) -> AnyArray:
        xp = self.knots.__array_namespace__()
        return xp.concatenate([self._expand_first_interval(xp.zeros(())), *self.penalty_roots])

    @property
    def band_width(self) -> int:
        return self.degree + 1

    def compute_fixed_effects(self, means: AnyArray | None) -> tuple[AnyArray, AnyArray]:
        """The random directions are the functions (x − κ)₊ᵈ, which vanish on the first interval."""
        xp = self.knots.__array_namespace__()
        half_range, powers = (self.knots[-1] - self.knots[0]) / 2, np.arange(self.degree + 1)
        functionals = half_range ** powers[:, None] * self._expand_first_interval(self.knots[0])
        return functionals, -2 * powers.sum() * xp.log(half_range)

    def format_coefficient_names(self, variable: str, count: int) -> list[str]:
        powers = [f"{variable}^{power}" for power in range(2, self.degree + 1)]
        return ["Intercept", variable, *powers, *(f"u{i}" for i in range(1, count - self.degree))]

    def select_blup_indices(self, indices: np.ndarray) -> np.ndarray:
        return indices[self.nullity - self.size :]

    def _expand_first_interval(self, origin: AnyArray) -> AnyArray:
        """Each basis function on the first interval, in powers of x − origin: (d + 1, size)."""
        shift, powers = origin - self.knots[0], range(self.degree + 1)
        binomials = np.array([[comb(j, i) for j in powers] for i in powers])
        exponents = np.subtract.outer(powers, powers).T.clip(0)
        shift_powers = self.knots.__array_namespace__().stack([shift**power for power in powers])
        return (binomials * shift_powers[exponents]) @ self._taylor_coefficients[0]
