"""The `Factorization` interface: A = C'WC + S in a form that makes each trial λ and θ cheap.

`prepare` does the work that depends only on the design and the weights, and `with_response` the
rest. After that, everything but the leverages depends on the cross-products alone.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar, NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from jaxsmooth.core.design.blocks import IndicatorBlock
from jaxsmooth.core.design.design_matrix import Coefficients
from jaxsmooth.core.design.observations import Observations
from jaxsmooth.core.model.working_model import WorkingModel
from jaxsmooth.core.numerics.linalg import invert


class CriterionTerms(NamedTuple):
    """The two numbers from which every criterion but leave-one-out CV follows."""

    logdet: Array  # log|A| − log|S|₊; under ML, over the random directions alone
    penalized_rss: Array  # the residual sum of squares, or the deviance, plus the penalty


class FactorizationRequest(NamedTuple):
    """How a factorization will be used."""

    needs_leverage: bool = False
    has_batched_weights: bool = False  # under `vmap`, with one design for the whole batch
    # The middle of the range of log λ that is searched; None if λ is fixed.
    reference_log_lam: Array | None = None
    # Equal for groups of the largest factor whose weighted cross-products are equal.
    group_class_codes: IndicatorBlock | None = None


class CriterionFactorization(ABC):
    """The part of a factorization that a criterion needs."""

    model: WorkingModel

    @abstractmethod
    def summarize(self, params: Array, ml: bool = False) -> CriterionTerms: ...


class Factorization(CriterionFactorization):
    """Each implementation is a frozen pytree dataclass, registered in `selector`."""

    # Whether a trial needs no matrix factorization, so that a grid is evaluated in one pass.
    is_vectorizable: ClassVar[bool] = True

    @classmethod
    @abstractmethod
    def supports(cls, model: WorkingModel, request: FactorizationRequest) -> bool: ...

    @classmethod
    @abstractmethod
    def prepare(
        cls, model: WorkingModel, weights: Array, request: FactorizationRequest
    ) -> tuple[Self, Array]:
        """The factorization without a response, and whether the weighted design has lost rank."""

    @abstractmethod
    def with_response(self, rows: Observations, centering: Array | None = None) -> Self:
        """`rows` has the prepared total weights. `centering` is an unpenalized fit near its y."""

    @abstractmethod
    def compute_coefficients(self, params: Array) -> Coefficients: ...

    def build_variance_function(self) -> Callable[[Array], Array]:
        """The function of the parameters that gives each row's c'A⁻¹c: its leverage over weight."""
        raise NotImplementedError(f"{type(self).__name__} does not support needs_leverage")

    @property
    def uses_lapack(self) -> bool:
        """Whether each trial calls LAPACK, which on a CPU takes a batch one member at a time."""
        return False

    @property
    def is_large(self) -> bool:
        """Whether it is a `DenseFactorization` of a model that has `large_terms`."""
        return False

    @property
    def is_balanced(self) -> bool:
        """Whether all groups have the same cross-products, so that θ has one local optimum."""
        return False


def compute_fixed_effect_logdet(model: WorkingModel, covariance: Array) -> Array:
    """The term that turns log|A| into ML's, from F'A⁻¹F for F = `fixed_effect_functionals`."""
    return invert(covariance + jnp.diag(model.null_padding)).logdet
