"""Pure JAX: arrays in, pytrees out. Every function takes `jit`, `vmap` and `grad`."""

from jaxsmooth.core.estimation.objectives import gcv, loocv, ml, penalized_loss, reml
from jaxsmooth.core.estimation.ridge.api import huber_ridge_loss, ridge
from jaxsmooth.core.estimation.ridge.stages import RidgeSolution
from jaxsmooth.core.estimation.smooth import basis, smooth, spline_model
from jaxsmooth.core.estimation.solve import Solution, solve
from jaxsmooth.core.families.base import Family
from jaxsmooth.core.families.links import Link
from jaxsmooth.core.inference.covariance import covariance
from jaxsmooth.core.model.array_effects import RandomEffect
from jaxsmooth.core.model.matrix_model import Model
from jaxsmooth.core.numerics.status import Status

__all__ = [
    "Family",
    "Link",
    "Model",
    "RandomEffect",
    "RidgeSolution",
    "Solution",
    "Status",
    "basis",
    "covariance",
    "gcv",
    "huber_ridge_loss",
    "loocv",
    "ml",
    "penalized_loss",
    "reml",
    "ridge",
    "smooth",
    "solve",
    "spline_model",
]
