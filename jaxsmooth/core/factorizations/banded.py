"""One smooth with new weights in each member of a batch: a banded LDL' in scalar arithmetic.

Under `vmap` every scalar becomes a vector over the batch, and LAPACK is never called. The
unpenalized columns and y form a dense border, so that no λ is too large to factorize.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import register_dataclass

from jaxsmooth.core.design.design_matrix import UNCHUNKED_ROWS, Coefficients
from jaxsmooth.core.design.gram_products import compute_gram
from jaxsmooth.core.design.observations import Observations
from jaxsmooth.core.factorizations.base import (
    CriterionTerms,
    Factorization,
    FactorizationRequest,
    compute_fixed_effect_logdet,
)
from jaxsmooth.core.model.cross_products import (
    compute_residual_sum,
    compute_sum_of_squares,
    fit_unpenalized_columns,
)
from jaxsmooth.core.model.working_model import WorkingModel
from jaxsmooth.core.numerics.linalg import CholeskySolution, invert, solve_cholesky


class BandedFactor(NamedTuple):
    """For each banded column: its pivot, its row of L, and its border after elimination."""

    pivot: Array
    lower: list[Array]  # entry d is L[j, j − 1 − d]
    border: list[Array]


@register_dataclass
@dataclass(frozen=True)
class BandedFactorization(Factorization):
    """A trial costs O(p). Before `with_response`, `border` and `corner` lack y's entries."""

    model: WorkingModel
    gram: list[Array]  # entry d holds the products of columns j and j − d
    penalty: list[Array]
    penalty_logdet: Array
    border: list[Array]  # products of the banded columns with each unpenalized one, and y
    corner: Array  # products of the unpenalized columns and y
    centering_coefficients: Array  # of the unpenalized columns

    @classmethod
    def supports(cls, model: WorkingModel, request: FactorizationRequest) -> bool:
        is_banded = model.band is not None and model.design.n <= UNCHUNKED_ROWS
        return is_banded and request.has_batched_weights and not request.needs_leverage

    @classmethod
    def prepare(
        cls, model: WorkingModel, weights: Array, request: FactorizationRequest
    ) -> tuple[Self, Array]:
        assert model.band is not None
        (columns, unpenalized), penalty = _build_columns(model), model.band.penalty
        corner, zeros = compute_gram(unpenalized, weights), jnp.zeros(unpenalized.shape[1])
        is_deficient = fit_unpenalized_columns(corner, zeros, model.null_padding)[1]
        size, lags = len(penalty), range(model.band.width + 1)
        factors = [jnp.pad(columns, [(0, 0), (lag, 0)])[:, :size] for lag in lags]
        factors += [column[:, None] for column in unpenalized.T]
        sums = jnp.split(weights @ jnp.hstack([columns * other for other in factors]), len(factors))
        diagonals = [jnp.pad(jnp.diag(penalty, -lag), (min(lag, size), 0)) for lag in lags]
        gram, border, logdet = sums[: len(lags)], sums[len(lags) :], invert(penalty).logdet
        return cls(model, gram, diagonals, logdet, border, corner, zeros), is_deficient

    def with_response(self, rows: Observations, centering: Array | None = None) -> Self:
        model, weights, nullity = self.model, rows.total_weights, len(self.centering_coefficients)
        (columns, unpenalized), gram = _build_columns(model), self.corner[:nullity, :nullity]
        y = rows.y if model.offset is None else rows.y - model.offset
        if centering is None:
            rhs = (weights * y) @ unpenalized
            centering = fit_unpenalized_columns(gram, rhs, model.null_padding)[0]
        else:
            centering = centering @ model.null_selector
        centered = y - unpenalized @ centering
        rhs = (weights * centered) @ unpenalized
        corner = jnp.block([[gram, rhs[:, None]], [rhs, compute_sum_of_squares(rows, centered)]])
        border = [*self.border[:nullity], (weights * centered) @ columns]
        return replace(self, border=border, corner=corner, centering_coefficients=centering)

    def summarize(self, params: Array, ml: bool = False) -> CriterionTerms:
        model, nullity = self.model, len(self.centering_coefficients)
        assert model.band is not None
        functionals = list(model.fixed_effect_functionals.T @ model.band.to_working) if ml else []
        logdet, schur_term, _ = self._eliminate_band(params, self.border + functionals)
        solved = self._solve_corner(schur_term)
        logdet += solved.logdet - self.penalty_logdet - len(self.gram[0]) * params[0]
        if ml:
            reduced = jnp.eye(nullity) - schur_term[:nullity, nullity + 1 :]
            covariance = schur_term[nullity + 1 :, nullity + 1 :]
            covariance += reduced.T @ solved.inverse @ reduced
            logdet += compute_fixed_effect_logdet(model, covariance)
        explained = schur_term[nullity, nullity] + solved.quadratic_form
        return CriterionTerms(logdet, compute_residual_sum(self.corner[-1, -1], explained))

    def compute_coefficients(self, params: Array) -> Coefficients:
        model = self.model
        assert model.band is not None
        _, schur_term, factor = self._eliminate_band(params, self.border)
        unpenalized = self._solve_corner(schur_term).solution
        pairs = zip(factor.border, unpenalized, strict=False)
        rhs = factor.border[-1] - sum(column * coefficient for column, coefficient in pairs)

        def back_substitute(partial_sums: list[Array], row: tuple) -> tuple:
            value = row[0] - partial_sums[0]
            shifted = zip([*partial_sums[1:], 0], row[1], strict=True)
            return [total + entry * value for total, entry in shifted], value

        initial, rows = [jnp.zeros(())] * len(factor.lower), (rhs / factor.pivot, factor.lower)
        banded: Array
        _, banded = lax.scan(back_substitute, initial, rows, reverse=True)
        unpenalized += self.centering_coefficients
        return Coefficients(model.band.to_working @ banded + model.null_selector @ unpenalized)

    def _solve_corner(self, schur_term: Array) -> CholeskySolution:
        nullity = len(self.centering_coefficients)
        system = self.corner[:nullity] - schur_term[:nullity, : nullity + 1]
        return solve_cholesky(system[:, :nullity], jnp.zeros(nullity), system[:, nullity])

    def _eliminate_band(
        self, params: Array, border: list[Array]
    ) -> tuple[Array, Array, BandedFactor]:
        """The band's log-determinant, border'band⁻¹border, and the factor."""
        lam, width = jnp.exp(params[0]), len(self.gram) - 1
        pairs = [(a, b) for a in range(len(border)) for b in range(a + 1)]

        def eliminate_column(state: tuple, column: tuple) -> tuple:
            previous, logdet, sums = state  # previous[d] is column j − 1 − d
            gram, penalty, edge = column
            entries = [g + lam * s for g, s in zip(gram, penalty, strict=True)]
            pivot, unscaled, lower = entries[0], entries[1:], entries[1:]
            for d in reversed(range(width)):
                for e in range(d + 1, width):
                    unscaled[d] -= unscaled[e] * previous[d].lower[e - d - 1]
                lower[d] = unscaled[d] / previous[d].pivot
                pivot -= lower[d] * unscaled[d]
                edge = [a - lower[d] * b for a, b in zip(edge, previous[d].border, strict=True)]
            sums = [s + edge[a] * edge[b] / pivot for s, (a, b) in zip(sums, pairs, strict=True)]
            current = BandedFactor(pivot, lower, edge)
            return ([current, *previous[:-1]], logdet + jnp.log(pivot), sums), current

        zero = jnp.zeros(())
        identity_column = BandedFactor(zero + 1, [zero] * width, [zero] * len(border))
        initial = ([identity_column] * width, zero, [zero] * len(pairs))
        columns = (self.gram, self.penalty, border)
        factor: BandedFactor
        unroll = 1 if jax.default_backend() == "cpu" else 4  # a GPU copies the carry at every step
        (_, logdet, sums), factor = lax.scan(eliminate_column, initial, columns, unroll=unroll)
        indices = range(len(border))
        square = [[sums[pairs.index((max(a, b), min(a, b)))] for b in indices] for a in indices]
        return logdet, jnp.array(square), factor


def _build_columns(model: WorkingModel) -> tuple[Array, Array]:
    """The banded columns and the unpenalized ones."""
    assert model.band is not None
    return model.band.design.to_matrix(), model.design.multiply(model.null_selector)
