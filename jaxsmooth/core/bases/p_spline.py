"""`bs="ps"`: the P-spline of Eilers and Marx (1996)."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jax.tree_util import register_dataclass

from jaxsmooth.core.bases.bspline import BSplineBasis
from jaxsmooth.core.numerics.pytrees import AnyArray


@register_dataclass
@dataclass(frozen=True, eq=False)
class PSplineBasis(BSplineBasis):
    """k B-splines, with a penalty on the second differences of their coefficients."""

    name = "ps"

    @classmethod
    def _get_min_k(cls, degree: int) -> int:
        return max(degree + 1, 3)

    @classmethod
    def _get_min_knot_count(cls, degree: int) -> int:
        return cls._get_min_k(degree) + degree + 1

    @classmethod
    def _compute_knots(cls, degree: int, k: int, distinct: np.ndarray) -> np.ndarray:
        padding = (distinct[-1] - distinct[0]) / 1000
        spacing = (distinct[-1] - distinct[0] + 2 * padding) / (k - degree)
        return distinct[0] - padding + spacing * np.arange(-degree, k + 1)

    @property
    def _knot_sequence(self) -> AnyArray:
        return self.knots

    @cached_property
    def penalty_roots(self) -> tuple[AnyArray, ...]:
        xp = self.knots.__array_namespace__()
        return (xp.asarray(np.diff(np.eye(self.size), 2, axis=0)),)

    @cached_property
    def null_space(self) -> AnyArray:
        xp = self.knots.__array_namespace__()
        return xp.asarray(np.vander(np.linspace(-1, 1, self.size), 2, increasing=True))

    @cached_property
    def coefficient_map(self) -> AnyArray:
        return self.knots.__array_namespace__().eye(self.size)

    @property
    def band_width(self) -> int:
        return max(self.degree, 2)

    def build_margin_coefficient_map(self, x: np.ndarray, count: int) -> np.ndarray:
        return self.evaluate(np.linspace(x.min(), x.max(), count))
