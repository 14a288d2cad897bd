"""The means and variances of a fit's linear predictor at new rows."""

from dataclasses import dataclass
from typing import Any, ClassVar

from jax.tree_util import register_dataclass

from jaxsmooth.core.design.design_matrix import Coefficients, DesignMatrix, Gram
from jaxsmooth.core.inference.sensitivity import ConditionalFit
from jaxsmooth.core.numerics.pytrees import AnyArray, static
from jaxsmooth.core.random_effects.base import CovarianceStructure


@register_dataclass
@dataclass(frozen=True, eq=False)
class RowTargets:
    """`design` has all of a model's columns, or only the leading ones.

    Attributes:
        design: The rows.
        unexplained: `build_unexplained_effects` of the rows, which adds to their variance.
        structures: The covariance structure of each random term.
        noise_variance: A variance to add to each row's, at scale 1.
    """

    design: DesignMatrix
    unexplained: tuple[AnyArray, ...] = ()
    structures: tuple[CovarianceStructure, ...] = static(default=())
    noise_variance: AnyArray = 0.0

    multiply: ClassVar[Any] = staticmethod(DesignMatrix.matvec)
    compute_quadratic_forms: ClassVar[Any] = staticmethod(DesignMatrix.compute_quadratic_forms)

    def compute_means(self, coefs: Coefficients) -> AnyArray:
        groups = None if self.design.groups is None else coefs.groups
        return self.multiply(self.design, Coefficients(coefs.dense[: self._size], groups))

    def compute_moments(self, fit: ConditionalFit) -> tuple[AnyArray, AnyArray]:
        inverse = fit.inverse
        if self.design.groups is None:
            inverse = Gram(inverse.dense[: self._size, : self._size])
        variances = self.compute_quadratic_forms(self.design, inverse).clip(0) + self.noise_variance
        for structure, values in zip(self.structures, self.unexplained, strict=False):
            effects = values @ structure.build_factor(fit.factor_entries)
            variances = variances + (effects**2).sum(axis=1)
        return self.compute_means(fit.coefs), fit.scale * variances

    @property
    def _size(self) -> int:
        return sum(self.design.sizes)
