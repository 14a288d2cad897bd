"""The covariance structures that a random term can have."""

from jaxsmooth.core.random_effects.base import CovarianceStructure
from jaxsmooth.core.random_effects.scalar import ScalarCovariance
from jaxsmooth.core.random_effects.unstructured import UnstructuredCovariance

COVARIANCE_STRUCTURES: tuple[type[CovarianceStructure], ...] = (
    ScalarCovariance,
    UnstructuredCovariance,
)


def select_covariance_structure(size: int) -> type[CovarianceStructure]:
    return next(structure for structure in COVARIANCE_STRUCTURES if structure.supports(size))
