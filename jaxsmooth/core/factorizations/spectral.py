"""One penalty and one set of weights: diagonalize once, and each trial λ costs O(p)."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import jax.numpy as jnp
from jax import Array
from jax.tree_util import register_dataclass

from jaxsmooth.core.design.design_matrix import Coefficients
from jaxsmooth.core.design.observations import Observations
from jaxsmooth.core.factorizations.base import (
    CriterionTerms,
    Factorization,
    FactorizationRequest,
    compute_fixed_effect_logdet,
)
from jaxsmooth.core.factorizations.dense import DenseFactorization
from jaxsmooth.core.model.cross_products import (
    CrossProducts,
    compute_cross_products,
    compute_residual_sum,
)
from jaxsmooth.core.model.penalties import build_penalty_matrix
from jaxsmooth.core.model.working_model import WorkingModel
from jaxsmooth.core.numerics.linalg import compute_inverse_root, compute_log_and_reciprocal, eigh


@register_dataclass
@dataclass(frozen=True)
class SpectralFactorization(Factorization):
    """V'(C'WC + λS)V = diag(1 − s + s·λ/λ₀)."""

    model: WorkingModel
    products: CrossProducts
    reference_log_lam: Array  # log λ₀
    logdet: Array  # at λ₀
    eigenvalues: Array  # s
    eigenvectors: Array  # V
    rotated_rhs: Array  # V'C'Wy

    @classmethod
    def supports(cls, model: WorkingModel, request: FactorizationRequest) -> bool:
        has_one_parameter = model.penalty_count == 1 and not model.random.theta_count
        is_searched = request.reference_log_lam is not None
        return has_one_parameter and is_searched and model.design.groups is None

    @classmethod
    def prepare(
        cls, model: WorkingModel, weights: Array, request: FactorizationRequest
    ) -> tuple[Self, Array]:
        assert request.reference_log_lam is not None
        dense, is_deficient = DenseFactorization.prepare(model, weights, request)
        return cls.from_cross_products(
            model, dense.products, request.reference_log_lam
        ), is_deficient

    @classmethod
    def from_cross_products(
        cls, model: WorkingModel, products: CrossProducts, log_lam: Array
    ) -> Self:
        """Rounding errors grow with the distance from `log_lam`, so it should be mid-range."""
        lam = jnp.exp(log_lam)
        penalty = build_penalty_matrix(model.penalty, lam)
        logdet, root = compute_inverse_root(products.gram.dense + penalty)
        values, vectors = eigh(root @ penalty @ root.T)
        is_unpenalized = jnp.arange(len(values)) < model.nullity
        # 1 − s stays above its rounding error, or a very small λ would seem to explain all of y.
        values = jnp.where(is_unpenalized, 0, jnp.clip(values, 1e-16, 1 - 1e-14))
        # A padded column has no data, and only a constant penalty: its s is exactly 1.
        is_padding = model.penalty.compute_total(0 * lam)[1] @ vectors**2 > 0.5
        values, vectors = jnp.where(is_padding, 1, values), root.T @ vectors
        logdet -= model.penalty.compute_logdet(lam, model.unpenalized)
        return cls(model, products, log_lam, logdet, values, vectors, products.rhs.dense @ vectors)

    def with_response(self, rows: Observations, centering: Array | None = None) -> Self:
        products = compute_cross_products(self.model, rows, self.products.gram, centering)
        return replace(self, products=products, rotated_rhs=products.rhs.dense @ self.eigenvectors)

    def summarize(self, params: Array, ml: bool = False) -> CriterionTerms:
        values = self.eigenvalues
        inverse = compute_log_and_reciprocal(self._compute_diagonal(params))[1]
        diagonal_over_lam = (1 - values) * jnp.exp(self.reference_log_lam - params) + values
        logs = compute_log_and_reciprocal(jnp.where(values > 0, diagonal_over_lam, 1))[0]
        logdet = self.logdet + jnp.sum(logs)
        if ml:
            fixed = self.model.fixed_effect_functionals.T @ self.eigenvectors
            logdet += compute_fixed_effect_logdet(self.model, (fixed[:, None] * fixed) @ inverse)
        explained = self.rotated_rhs**2 @ inverse
        return CriterionTerms(
            logdet, compute_residual_sum(self.products.response_squares, explained)
        )

    def compute_coefficients(self, params: Array) -> Coefficients:
        centered = self.eigenvectors @ (self.rotated_rhs / self._compute_diagonal(params))
        return Coefficients(centered + self.products.centering_coefficients)

    def build_variance_function(self) -> Callable[[Array], Array]:
        design = self.model.design
        if not design.is_matrix:
            return DenseFactorization(self.model, self.products).build_variance_function()
        squares = design.multiply(self.eigenvectors) ** 2
        return lambda params: squares @ (1 / self._compute_diagonal(params))

    def _compute_diagonal(self, params: Array) -> Array:
        return 1 - self.eigenvalues + self.eigenvalues * jnp.exp(params - self.reference_log_lam)
