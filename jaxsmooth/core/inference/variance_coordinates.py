"""Unconstrained coordinates of the variance parameters, and the likelihood's curvature in them.

A coordinate is asinh of a relative covariance factor's entry, in units of the smallest detectable
value: logarithmic for large entries and linear near 0. Then come atanh ρ and the log dispersion, if
the model has them.
"""

from dataclasses import dataclass

import numpy as np
from jax.tree_util import register_dataclass

from jaxsmooth.core.estimation.solver import WorkingSolution
from jaxsmooth.core.families.base import Family
from jaxsmooth.core.inference.layout import TermLayout
from jaxsmooth.core.model.working_model import WorkingModel
from jaxsmooth.core.numerics.namespaces import decompose_symmetric, get_namespace
from jaxsmooth.core.numerics.pytrees import AnyArray, static

STEP = 1e-4  # of the central differences


@register_dataclass
@dataclass(frozen=True, eq=False)
class VarianceCoordinates:
    center: AnyArray  # the coordinates of the fitted parameters
    units: AnyArray
    unsmoothed: AnyArray  # `center`, with the smooths' λ at the lower end of their ranges
    to_theta: AnyArray
    has_scale: bool = static()
    has_residual: bool = static(default=False)

    @classmethod
    def from_solution(
        cls,
        family: Family,
        model: WorkingModel,
        solution: WorkingSolution,
        layout: TermLayout,
        total_weight: AnyArray,
    ) -> "VarianceCoordinates":
        params = solution.selected.params
        xp, parts = get_namespace(params), [model.log_lam_range[:, 1] / -2]
        for structure in model.random.theta_structures:
            level_count = layout.level_counts[layout.structures.index(structure)]
            parts.append(xp.full(structure.parameter_count, xp.log(level_count) / 2))
        units = xp.exp(xp.concatenate(parts)) / xp.sqrt(total_weight)
        center = xp.arcsinh(model.random.compute_entries(params) / units)
        if has_residual := solution.residual is not None:
            center = xp.append(center, solution.residual)
        if family.dispersion is not None:
            dispersion = solution.scale if family.has_additive_errors else solution.dispersion
            center = xp.append(center, xp.log(dispersion + 1e-300))
        lower, upper = model.log_lam_range[: len(layout.diagonals)].T
        unsmoothed = xp.concatenate([xp.arcsinh(xp.exp((upper - lower) / 2)), center[len(lower) :]])
        to_theta = model.reparameterization.to_theta
        return cls(center, units, unsmoothed, to_theta, family.has_scale, has_residual)

    @property
    def penalty_count(self) -> int:
        return len(self.units) - len(self.to_theta)

    def to_parameters(self, x: AnyArray) -> AnyArray:
        """log λ and θ at `x`."""
        xp, units, count = get_namespace(x), self.units, self.penalty_count
        scaled_entries = xp.sinh(x[: len(units)])
        log_lam = -xp.log(units[:count] ** 2 * (scaled_entries[:count] ** 2 + 1e-12))
        return xp.concatenate([log_lam, (units * scaled_entries)[count:]])

    def compute_factor_entries(self, x: AnyArray) -> AnyArray:
        """Each λ^(−½) and then θ in the data's units at `x`, up to sign."""
        xp, count = get_namespace(x), self.penalty_count
        entries = self.units * xp.sinh(x[: len(self.units)])
        return xp.concatenate([entries[:count], self.to_theta @ entries[count:]])

    def get_residual(self, x: AnyArray) -> AnyArray:
        """`WorkingSolution.residual` at `x`."""
        return x[len(self.units)] if self.has_residual else None

    def compute_dispersion(self, x: AnyArray) -> AnyArray:
        return get_namespace(x).exp(x[len(self.units) + self.has_residual :].sum())

    def compute_scale(self, x: AnyArray) -> AnyArray:
        return self.compute_dispersion(x) if self.has_scale else 1.0

    def build_stencil(self, start: int) -> AnyArray:
        """The points (2·d, D) of the central differences in the d coordinates from `start` on."""
        steps = STEP * np.eye(len(self.center))[start:]
        return self.center + np.vstack([steps, -steps])


def differentiate_on_stencil(values: AnyArray) -> AnyArray:
    """The derivatives (d, ...) of a function whose `values` are at the points of a stencil."""
    count = len(values) // 2
    return (values[:count] - values[count:]) / (2 * STEP)


def compute_principal_axes(hessian: AnyArray, min_curvature: float) -> AnyArray:
    """The eigenvectors of a log-likelihood's `hessian`, each one standard error long."""
    xp = get_namespace(hessian)
    values, vectors = decompose_symmetric((hessian + hessian.T) / 2)
    return vectors / xp.sqrt(xp.maximum(xp.abs(values), min_curvature))
