"""The general factorization: groups are eliminated block by block, then one dense Cholesky.

It is differentiable in every input, and so defines the derivatives of the other factorizations.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import register_dataclass

from jaxsmooth.core.design.design_matrix import Coefficients, Gram
from jaxsmooth.core.design.observations import Observations
from jaxsmooth.core.factorizations.base import (
    CriterionTerms,
    Factorization,
    FactorizationRequest,
    compute_fixed_effect_logdet,
)
from jaxsmooth.core.factorizations.groups import GroupCrossProducts
from jaxsmooth.core.factorizations.levels import eliminate_levels
from jaxsmooth.core.model.cross_products import (
    CrossProducts,
    add_jitter,
    compute_cross_products,
    compute_residual_sum,
    is_rank_deficient,
)
from jaxsmooth.core.model.working_model import WorkingModel
from jaxsmooth.core.numerics.linalg import UNROLLED_SIZE, solve_cholesky


class ReducedSystem(NamedTuple):
    """The equations (matrix + diag(diagonal))·x = vector of the dense columns."""

    matrix: Array
    diagonal: Array
    vector: Array
    squares: Array  # the part of y'y that the eliminated columns do not explain
    logdet: Array  # of the eliminated columns
    penalty_logdet: Array  # log|S|₊ of the dense columns


@register_dataclass
@dataclass(frozen=True)
class DenseFactorization(Factorization):
    """A trial costs O(p³ + groups·p²)."""

    model: WorkingModel
    products: CrossProducts

    is_vectorizable = False

    @classmethod
    def supports(cls, model: WorkingModel, request: FactorizationRequest) -> bool:
        return True

    @classmethod
    def prepare(
        cls, model: WorkingModel, weights: Array, request: FactorizationRequest
    ) -> tuple[Self, Array]:
        gram, is_deficient = compute_invertible_gram(model, weights)
        zeros = jnp.zeros(len(model.null_selector))
        return cls(
            model, CrossProducts(gram, Coefficients(zeros), jnp.zeros(()), zeros)
        ), is_deficient

    def with_response(self, rows: Observations, centering: Array | None = None) -> Self:
        products = compute_cross_products(self.model, rows, self.products.gram, centering)
        return self.with_products(products)

    def with_products(self, products: CrossProducts) -> Self:
        return replace(self, products=products)

    def with_gram(self, gram: Gram) -> "DenseFactorization":
        return DenseFactorization(self.model, self.products._replace(gram=gram))

    @property
    def uses_lapack(self) -> bool:
        return len(self.products.gram.dense) > UNROLLED_SIZE

    @property
    def is_large(self) -> bool:
        return bool(self.model.random.large_terms)

    def summarize(self, params: Array, ml: bool = False) -> CriterionTerms:
        return self.solve(params, ml)[0]

    def compute_coefficients(self, params: Array) -> Coefficients:
        return self.solve(params)[1]()

    def solve(
        self, params: Array, ml: bool = False
    ) -> tuple[CriterionTerms, Callable[[], Coefficients]]:
        """The criterion's terms and a function for the coefficients, from one factorization."""
        return self._solve_reduced(params, self.reduce(params), ml)

    def solve_random_effects(
        self, params: Array
    ) -> tuple[CriterionTerms, Callable[[], Coefficients]]:
        """`solve` with all other coefficients at 0, so that `logdet` is log|Λ'Z'WZΛ + I|."""
        system = self.reduce(params)
        size = len(system.vector)
        is_random = self.model.is_random_effect[:size]
        system = system._replace(
            matrix=jnp.where(is_random & is_random[:, None], system.matrix, 0),
            diagonal=system.diagonal + self.model.unpenalized[:size],
            vector=jnp.where(is_random, system.vector, 0),
        )
        return self._solve_reduced(params, system, False)

    def _solve_reduced(
        self, params: Array, system: ReducedSystem, ml: bool
    ) -> tuple[CriterionTerms, Callable[[], Coefficients]]:
        solved = solve_cholesky(system.matrix, system.diagonal, system.vector)
        logdet = system.logdet + solved.logdet - system.penalty_logdet
        if ml:
            functionals = self.model.fixed_effect_functionals[: len(system.vector)]
            covariance = functionals.T @ solved.inverse @ functionals
            logdet += compute_fixed_effect_logdet(self.model, covariance)
        total = self.products.response_squares
        penalized_rss = compute_residual_sum(total, total - system.squares + solved.quadratic_form)
        terms = CriterionTerms(logdet, penalized_rss)
        return terms, lambda: self._substitute(params, solved.solution)

    def reduce(self, params: Array) -> ReducedSystem:
        """Eliminate all but the dense columns, and scale those of correlated terms by Λ."""
        model, (gram, rhs, squares, centering) = self.model, self.products
        matrix, vector, logdet = gram.dense, rhs.dense, jnp.zeros(())
        penalty, unpenalized, columns = model.penalty, model.unpenalized, self._dense_columns
        if columns is not None:
            elimination = eliminate_levels(model, self.products, params)
            logdet, matrix = elimination.logdet, elimination.matrix
            vector = vector[columns] - elimination.response_term[1:]
            squares -= elimination.response_term[0]
            penalty, unpenalized = jax.tree.map(lambda x: x[..., columns], (penalty, unpenalized))
        elif gram.groups is not None:
            logdet, schur_term = self._eliminate_groups(params)
            matrix, vector = matrix - schur_term[:-1, :-1], vector - schur_term[-1, :-1]
            squares -= schur_term[-1, -1]
        if model.random.dense_terms:
            scale = partial(
                model.random.apply_factor, params, transposed=True, retained_columns=columns
            )
            matrix, vector = scale(scale(matrix).T), scale(vector)
        lam = jnp.exp(params[: model.penalty_count])
        penalty_matrix, diagonal = penalty.compute_total(lam)
        if penalty_matrix is not None:
            gradient = penalty_matrix @ centering  # 0, but its derivative in the penalty is not
            matrix, vector = matrix + penalty_matrix, vector - gradient
            squares += centering @ gradient
        penalty_logdet = penalty.compute_logdet(lam, unpenalized)
        return ReducedSystem(matrix, diagonal, vector, squares, logdet, penalty_logdet)

    def compute_inverse(self, params: Array) -> Gram:
        """The entries of A⁻¹ that a row can reach, as ∂log|A|/∂A: `cross` sums both triangles."""
        gram = self.products.gram
        inverse = jax.grad(lambda gram: self.with_gram(gram).summarize(params).logdet)(gram)
        if self.model.design.sparsity is None:
            return inverse
        elimination = eliminate_levels(self.model, self.products, params)
        return inverse._replace(factored=elimination.build_inverse())

    def build_variance_function(self) -> Callable[[Array], Array]:
        design = self.model.design
        return lambda params: design.compute_quadratic_forms(self.compute_inverse(params))

    def _eliminate_groups(self, params: Array) -> tuple[Array, Array]:
        groups = GroupCrossProducts.from_cross_products(self.model, self.products)
        return groups.eliminate(self.model, params)

    def _substitute(self, params: Array, solution: Array) -> Coefficients:
        """All coefficients, from the solution of the reduced system."""
        model, products, columns = self.model, self.products, self._dense_columns
        dense, effects = model.random.apply_factor(params, solution, retained_columns=columns), None
        if columns is not None:
            dense, effects = eliminate_levels(model, products, params).substitute(dense)
        elif products.gram.groups is not None:
            groups = GroupCrossProducts.from_cross_products(model, products)
            effects = groups.compute_effects(model, params, dense)
        return Coefficients(dense + products.centering_coefficients, effects)

    @property
    def _dense_columns(self) -> np.ndarray | None:
        """The indices of the columns of `Gram.dense`, if the design has a sparsity."""
        design = self.model.design
        if design.sparsity is None:
            return None
        return design.get_block_columns(design.dense_block_indices)


def compute_invertible_gram(model: WorkingModel, weights: Array) -> tuple[Gram, Array]:
    """C'WC, with a jitter if its unpenalized part has lost rank, and whether it has."""
    gram = model.design.compute_gram(weights)
    is_deficient = is_rank_deficient(model, gram)
    return add_jitter(model, gram, is_deficient), is_deficient


def build_dense_factorization(
    model: WorkingModel, rows: Observations, centering: Array | None = None
) -> tuple[DenseFactorization, Array]:
    """The general factorization of `rows`, and whether the weighted design has lost rank."""
    prepared, is_deficient = DenseFactorization.prepare(
        model, rows.total_weights, FactorizationRequest()
    )
    return prepared.with_response(rows, centering), is_deficient


def condition_on_fixed_effects(model: WorkingModel, gram: Gram) -> Gram:
    """`gram` with a penalty so large that all coefficients but the random effects are 0."""
    is_reported = ~model.is_random_effect[: len(gram.dense)]
    penalty = jax.lax.stop_gradient(1e20 * (jnp.diag(gram.dense) + 1e-20))
    return gram._replace(dense=gram.dense + jnp.diag(is_reported * penalty))
