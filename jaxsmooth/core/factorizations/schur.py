"""A grid search over one λ of several: the columns outside its penalty are eliminated once."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array
from jax.tree_util import register_dataclass

from jaxsmooth.core.factorizations.base import CriterionFactorization, CriterionTerms
from jaxsmooth.core.factorizations.dense import DenseFactorization
from jaxsmooth.core.model.cross_products import compute_residual_sum
from jaxsmooth.core.model.working_model import WorkingModel
from jaxsmooth.core.numerics.linalg import compute_schur_term, solve_cholesky


@register_dataclass
@dataclass(frozen=True)
class SchurFactorization(CriterionFactorization):
    """For REML with diagonal penalties and no groups, while the other λ are fixed."""

    model: WorkingModel
    retained_columns: Array
    system: Array  # their Schur complement, with the reduced right-hand side as the last column
    logdet: Array  # of the eliminated columns
    quadratic_form: Array  # what those explain of y'y
    response_squares: Array

    @classmethod
    def from_dense(
        cls, dense: DenseFactorization, params: Array, eliminated: Array, retained: Array
    ) -> "SchurFactorization":
        model, (gram, rhs, squares, _) = dense.model, dense.products
        bordered = jnp.column_stack([gram.dense[retained].T, rhs.dense])
        diagonal = model.penalty.compute_total(jnp.exp(params))[1]
        matrix = gram.dense[eliminated][:, eliminated] + jnp.diag(diagonal[eliminated])
        logdet, schur_term = compute_schur_term(matrix, bordered[eliminated])
        system = bordered[retained] - schur_term[:-1]
        return cls(model, retained, system, logdet, schur_term[-1, -1], squares)

    def summarize(self, params: Array, ml: bool = False) -> CriterionTerms:
        penalty, lam = self.model.penalty, jnp.exp(params)
        diagonal = penalty.compute_total(lam)[1][self.retained_columns]
        solved = solve_cholesky(self.system[:, :-1], diagonal, self.system[:, -1])
        logdet = self.logdet + solved.logdet - penalty.compute_logdet(lam, self.model.unpenalized)
        explained = self.quadratic_form + solved.quadratic_form
        return CriterionTerms(logdet, compute_residual_sum(self.response_squares, explained))
