"""`bs="cc"`: the cyclic cubic regression spline."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from jax.tree_util import register_dataclass

from jaxsmooth.core.bases.base import BasisOptions
from jaxsmooth.core.bases.bspline import CubicSplineBasis
from jaxsmooth.core.numerics.pytrees import AnyArray


@register_dataclass
@dataclass(frozen=True, eq=False)
class CyclicCubicBasis(CubicSplineBasis):
    """Periodic cubic splines. The first and last of k knots coincide, so `size` is k − 1."""

    name = "cc"
    is_periodic = True

    @classmethod
    def _get_min_k(cls, degree: int) -> int:
        return 4

    @classmethod
    def _from_distinct_values(
        cls, options: BasisOptions, degree: int, distinct: np.ndarray, min_default_k: int
    ) -> Self:
        if options.knots is not None and len(options.knots) == 2:  # the endpoints of the period
            distinct = np.union1d(distinct, options.knots)
            options = options._replace(knots=None)
        return super()._from_distinct_values(options, degree, distinct, min_default_k)

    @cached_property
    def _knot_sequence(self) -> AnyArray:
        knots, xp = self.knots, self.knots.__array_namespace__()
        period = knots[-1] - knots[0]
        return xp.concatenate([knots[-4:-1] - period, knots, knots[1:4] + period])

    @cached_property
    def _boundary_constraint_matrix(self) -> np.ndarray:
        count = self._bspline_count
        return np.eye(count - 3)[(np.arange(count) - 1) % (count - 3)]

    @cached_property
    def null_space(self) -> AnyArray:
        return self.knots.__array_namespace__().ones((self.size, 1))
