"""A term with a known covariance, in a basis that makes its cross-products diagonal.

Each of its r columns is then a group with one effect. Under the weights that the term's root was
computed for, its columns already are that basis; other weights need an eigendecomposition.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import register_dataclass

from jaxsmooth.core.design.design_matrix import Coefficients, DesignMatrix, Gram
from jaxsmooth.core.design.observations import Observations
from jaxsmooth.core.factorizations.base import CriterionTerms, Factorization, FactorizationRequest
from jaxsmooth.core.factorizations.dense import DenseFactorization, build_dense_factorization
from jaxsmooth.core.factorizations.groups import compute_conditional_covariance
from jaxsmooth.core.factorizations.pooled import MAX_COLUMNS, PooledFactorization
from jaxsmooth.core.model.cross_products import CrossProducts, compute_cross_products
from jaxsmooth.core.model.working_model import WorkingModel
from jaxsmooth.core.numerics.linalg import eigh
from jaxsmooth.core.random_effects.factors import RandomFactors

MAX_OTHER_ENTRIES = 2**24  # of the other columns, which are materialized
DIAGONAL_TOLERANCE = 1e-12  # relative to the largest eigenvalue


class DiagonalBasis(NamedTuple):
    is_identity: Array
    vectors: Array  # (r, r); unused if `is_identity`

    def rotate(self, values: Array, inverse: bool = False) -> Array:
        """Map the last axis of `values` from the term's columns to this basis, or back."""
        return lax.cond(
            self.is_identity,
            lambda: values,
            lambda: values @ (self.vectors.T if inverse else self.vectors),
        )


class DiagonalInverse(NamedTuple):
    """The `FactoredInverse` of a `DiagonalFactorization`."""

    term_columns: Array
    other_columns: Array
    basis: DiagonalBasis
    variances: Array  # M, (r,)
    regression: Array  # on the other columns, (r, f)

    def eliminate_rows(self, design: DesignMatrix) -> tuple[Array, Array]:
        rows = jnp.asarray(design.to_matrix())
        rotated = self.basis.rotate(rows[:, self.term_columns])
        return rotated**2 @ self.variances, rows[:, self.other_columns] - rotated @ self.regression


@register_dataclass
@dataclass(frozen=True)
class DiagonalFactorization(Factorization):
    """With f other columns, a trial costs O(f³ + r·f²)."""

    model: WorkingModel
    grouped: DenseFactorization  # of the other columns, with the term's as its groups
    basis: DiagonalBasis

    is_vectorizable = False

    @classmethod
    def supports(cls, model: WorkingModel, request: FactorizationRequest) -> bool:
        if model.random.diagonal_term is None or request.needs_leverage:
            return False
        return model.design.n * len(_split_columns(model)[1]) <= MAX_OTHER_ENTRIES

    @classmethod
    def prepare(
        cls, model: WorkingModel, weights: Array, request: FactorizationRequest
    ) -> tuple[Self, Array]:
        design, (term, others) = model.design, _split_columns(model)
        size, rank = len(model.null_selector), term.stop - term.start
        probe = np.cos(np.arange(rank) ** 2.0)
        vectors = jnp.zeros((size, len(others) + 2)).at[others, np.arange(len(others))].set(1)
        columns = design.multiply(vectors.at[term, -2:].set(np.c_[np.ones(rank), probe]))
        products = jax.vmap(design.rmatvec, 1)(weights[:, None] * columns).dense[:, term]
        cross, row_sums, probed = products[:-2], products[-2], products[-1]
        error = jnp.max(jnp.abs(probed - row_sums * probe))
        is_diagonal = error <= DIAGONAL_TOLERANCE * jnp.max(row_sums)
        eigenvalues, rotation = lax.cond(
            is_diagonal,
            lambda: (row_sums, jnp.empty((rank, rank))),
            lambda: eigh(design.compute_gram(weights).dense[term, term]),
        )
        other_model = _build_other_model(model, columns[:, :-2])
        kind = PooledFactorization if len(others) <= MAX_COLUMNS else DenseFactorization
        grouped, is_deficient = kind.prepare(other_model, weights, FactorizationRequest())
        basis = DiagonalBasis(is_diagonal, rotation)
        cross = basis.rotate(cross).T[:, None]
        gram = Gram(grouped.products.gram.dense, cross, eigenvalues.clip(0)[:, None, None])
        return cls(
            model, replace(grouped, products=grouped.products._replace(gram=gram)), basis
        ), is_deficient

    def with_response(self, rows: Observations, centering: Array | None = None) -> Self:
        model, (term, others) = self.model, _split_columns(self.model)
        grouped, centering = self.grouped, None if centering is None else centering[others]
        products = compute_cross_products(grouped.model, rows, self.products.gram, centering)
        residuals = rows.y - grouped.model.design.multiply(products.centering_coefficients)
        if model.offset is not None:
            residuals -= model.offset
        rhs = self.basis.rotate(model.design.rmatvec(rows.total_weights * residuals).dense[term])
        products = products._replace(rhs=products.rhs._replace(groups=rhs[:, None]))
        return replace(self, grouped=grouped.with_products(products))

    @property
    def products(self) -> CrossProducts:
        """Their dense part is that of the other columns."""
        return self.grouped.products

    @property
    def uses_lapack(self) -> bool:
        return self.grouped.uses_lapack

    def summarize(self, params: Array, ml: bool = False) -> CriterionTerms:
        return self.grouped.summarize(params, ml)

    def compute_coefficients(self, params: Array) -> Coefficients:
        term, groups = _split_columns(self.model)[0], self.model.design.groups
        assert groups is not None
        dense, effects = self.grouped.compute_coefficients(params)
        effects = self.basis.rotate(effects[:, 0], inverse=True)
        coefs = jnp.concatenate([dense[: term.start], effects, dense[term.start :]])
        return Coefficients(coefs, jnp.zeros((groups.cell_count, groups.width)))

    def compute_inverse(self, params: Array) -> Gram:
        """A⁻¹ in factored form. `dense` is its block of the other columns."""
        gram, (term, others) = self.products.gram, _split_columns(self.model)
        factor = self.grouped.model.random.build_group_factor(params)
        variances = compute_conditional_covariance(factor, gram.groups.transpose(1, 2, 0))[1][0, 0]
        columns = jnp.arange(term.start, term.stop), jnp.asarray(others)
        regression = variances[:, None] * gram.cross[:, 0]
        factored = DiagonalInverse(*columns, self.basis, variances, regression)
        return Gram(self.grouped.compute_inverse(params).dense, factored=factored)


def build_posterior_factorization(
    model: WorkingModel, rows: Observations, centering: Array
) -> DenseFactorization | DiagonalFactorization:
    """A factorization with `compute_inverse`, and with the derivatives that `model` may need."""
    request = FactorizationRequest()
    if not (model.has_fixed_design and DiagonalFactorization.supports(model, request)):
        return build_dense_factorization(model, rows, centering)[0]
    prepared, _ = DiagonalFactorization.prepare(model, rows.total_weights, request)
    return prepared.with_response(rows, centering)


def _split_columns(model: WorkingModel) -> tuple[slice, np.ndarray]:
    """The columns of the diagonal term, and the indices of the others."""
    assert model.random.diagonal_term is not None
    start, rank, _ = model.random.diagonal_term
    term = slice(start, start + rank)
    return term, np.delete(np.arange(len(model.null_selector)), term)


def _build_other_model(model: WorkingModel, columns: Array) -> WorkingModel:
    """The model of the other `columns`, with the diagonal term's variance as that of its groups."""
    diagonal, others = model.random.diagonal_term, _split_columns(model)[1]
    assert diagonal is not None
    dense_terms = tuple(
        term._replace(first_column=int(np.searchsorted(others, term.first_column)))
        for term in model.random.dense_terms
    )
    return replace(
        model,
        design=DesignMatrix.from_matrix(columns),
        penalty=jax.tree.map(lambda values: values[..., others], model.penalty),
        null_selector=model.null_selector[others],
        fixed_effect_functionals=model.fixed_effect_functionals[others],
        group_multiplicities=None,
        random=RandomFactors((diagonal.structure,), dense_terms),
    )
