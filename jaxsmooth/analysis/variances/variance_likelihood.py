"""A fit's likelihood as a function of its `VarianceCoordinates`."""

from dataclasses import dataclass
from functools import cached_property

import jax
import numpy as np

from jaxsmooth.analysis import criterion
from jaxsmooth.analysis.small_sample import build_variance_coordinates
from jaxsmooth.core.inference.variance_coordinates import (
    VarianceCoordinates,
    compute_principal_axes,
    differentiate_on_stencil,
)
from jaxsmooth.core.numerics.pytrees import AnyArray
from jaxsmooth.fitting.estimate import Estimate
from jaxsmooth.runtime.compilation import compile_function


@dataclass(frozen=True, eq=False)
class VarianceLikelihood:
    estimate: Estimate

    @cached_property
    def problem(self) -> criterion.CriterionInputs:
        return criterion.build_criterion_inputs(self.estimate)

    @cached_property
    def coordinates(self) -> VarianceCoordinates:
        return build_variance_coordinates(self.estimate)

    @property
    def center(self) -> np.ndarray:
        return self.coordinates.center

    def compute_factor_entries(self, x: np.ndarray) -> np.ndarray:
        return self.coordinates.compute_factor_entries(x)

    def compute_scale(self, x: np.ndarray) -> float:
        return self.coordinates.compute_scale(x)

    def __call__(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the negative log-likelihood and its gradient at `x`."""
        return _compute_value_and_gradient(x, self.coordinates, self.problem)

    def compute_principal_axes(self, is_free: np.ndarray, min_curvature: float) -> np.ndarray:
        """Return the Hessian's eigenvectors over `is_free`, each one standard error long."""
        gradients = np.array([self(x)[1] for x in self.coordinates.build_stencil(0)])
        hessian = differentiate_on_stencil(gradients)[np.ix_(is_free, is_free)]
        return np.eye(len(is_free))[:, is_free] @ compute_principal_axes(hessian, min_curvature)


@compile_function
def _compute_value_and_gradient(
    x: AnyArray, coordinates: VarianceCoordinates, problem: criterion.CriterionInputs
) -> tuple[AnyArray, AnyArray]:
    return jax.value_and_grad(problem.evaluate_coordinates, 1)(coordinates, x)
