"""`bs="cr"`: the natural cubic regression spline."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jax.tree_util import register_dataclass

from jaxsmooth.core.bases.bspline import CubicSplineBasis
from jaxsmooth.core.numerics.pytrees import AnyArray


@register_dataclass
@dataclass(frozen=True, eq=False)
class CubicRegressionBasis(CubicSplineBasis):
    """Cubic splines with f″ = 0 at the first and last of k knots."""

    name = "cr"

    @classmethod
    def _get_min_k(cls, degree: int) -> int:
        return 3

    @cached_property
    def _knot_sequence(self) -> AnyArray:
        # With mirrored knots, `_boundary_constraint_matrix` does not depend on the knots.
        knots = self.knots
        inward = np.arange(1, 4).clip(0, len(knots) - 1)
        below, above = 2 * knots[0] - knots[inward[::-1]], 2 * knots[-1] - knots[-1 - inward]
        return knots.__array_namespace__().concatenate([below, knots, above])

    @cached_property
    def _boundary_constraint_matrix(self) -> np.ndarray:
        inner = np.eye(self._bspline_count - 2)
        return np.vstack([2 * inner[0] - inner[1], inner, 2 * inner[-1] - inner[-2]])

    @cached_property
    def null_space(self) -> AnyArray:
        return self._compute_monomial_coefficients()[1:-1, :2]

    @property
    def band_width(self) -> int:
        return 3
