"""`bs="ad"`: a P-spline whose smoothing parameter varies along x, as in mgcv."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from jax.tree_util import register_dataclass

from jaxsmooth.core.bases.base import BasisOptions
from jaxsmooth.core.bases.p_spline import PSplineBasis
from jaxsmooth.core.numerics.pytrees import AnyArray

DEFAULT_K = 40
PENALTY_COUNT = 5


@register_dataclass
@dataclass(frozen=True, eq=False)
class AdaptiveBasis(PSplineBasis):
    """The weight of each squared second difference is Σⱼ λⱼBⱼ, for five cubic B-splines Bⱼ."""

    name = "ad"

    @classmethod
    def check_options(cls, options: BasisOptions) -> None:
        super().check_options(options)
        if options.is_margin:
            raise ValueError(
                f"{options.label}: a margin has one penalty, so its bs cannot be {cls.name!r}"
            )

    @classmethod
    def from_data(cls, options: BasisOptions, x: np.ndarray, min_default_k: int) -> Self:
        if options.k is None and options.knots is None:
            min_k = cls._get_min_k(cls.resolve_degree(options.degree))
            k = min(DEFAULT_K, len(np.unique(x)), max(len(x) // 2, min_default_k))
            options = options._replace(k=max(k, min_k))
        return super().from_data(options, x, min_default_k)

    @classmethod
    def from_knots(cls, knots: AnyArray, degree: int | None, x: AnyArray) -> Self:
        cls.resolve_degree(degree)
        raise ValueError(
            f"bs={cls.name!r} has {PENALTY_COUNT} penalties, and core.smooth fits one. Use "
            "jaxsmooth.specify, which is also differentiable."
        )

    @cached_property
    def penalty_roots(self) -> tuple[AnyArray, ...]:
        xp = self.knots.__array_namespace__()
        return tuple(xp.asarray(np.sqrt(row)[:, None] * self._differences) for row in self._weights)

    def compute_column_scales(self, means: AnyArray) -> AnyArray:
        return means.__array_namespace__().ones(self.size)

    def diagonalize_penalties(self, scales: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The coordinates are the second differences."""
        vectors = np.linalg.pinv(self._differences)
        norms = np.linalg.norm(vectors, axis=0)
        return vectors / norms, self._weights / norms**2

    @property
    def _differences(self) -> np.ndarray:
        return np.diff(np.eye(self.size), 2, axis=0)

    @cached_property
    def _weights(self) -> np.ndarray:
        """(penalties, size − 2). With no more differences than `PENALTY_COUNT` there is one."""
        indices = np.arange(self.size - 2.0)
        if len(indices) <= PENALTY_COUNT:
            return np.ones((1, len(indices)))
        basis = PSplineBasis(3, self._compute_knots(3, PENALTY_COUNT, indices))
        return basis.evaluate(indices).T.clip(0)
