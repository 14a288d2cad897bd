"""The registered factorizations, and the choice among them."""

from jax import Array

from jaxsmooth.core.factorizations.banded import BandedFactorization
from jaxsmooth.core.factorizations.base import Factorization, FactorizationRequest
from jaxsmooth.core.factorizations.dense import DenseFactorization
from jaxsmooth.core.factorizations.diagonal import DiagonalFactorization
from jaxsmooth.core.factorizations.pooled import PooledFactorization
from jaxsmooth.core.factorizations.spectral import SpectralFactorization
from jaxsmooth.core.model.working_model import WorkingModel

# In order of preference. The last supports every model.
FACTORIZATIONS: tuple[type[Factorization], ...] = (
    BandedFactorization,
    SpectralFactorization,
    DiagonalFactorization,
    PooledFactorization,
    DenseFactorization,
)


def prepare_factorization(
    model: WorkingModel, weights: Array, request: FactorizationRequest
) -> tuple[Factorization, Array]:
    """`Factorization.prepare` of the first class that supports the model and the request."""
    selected = next(option for option in FACTORIZATIONS if option.supports(model, request))
    return selected.prepare(model, weights, request)
