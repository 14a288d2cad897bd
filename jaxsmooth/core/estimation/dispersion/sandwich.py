"""The covariance of a Huber fit under unequal noise."""

from dataclasses import replace

import jax.numpy as jnp
from jax import Array, lax

from jaxsmooth.core.design.design_matrix import Gram
from jaxsmooth.core.estimation.dispersion.scoring import (
    MIN_EVIDENCE,
    MIN_RESIDUAL_FRACTION,
    ROBUST_SCORE,
    WorkingProblem,
    compute_leverage,
)
from jaxsmooth.core.estimation.robust import RobustSolver
from jaxsmooth.core.estimation.solver import Solver, WorkingSolution
from jaxsmooth.core.estimation.working_problem import add_offset
from jaxsmooth.core.families.huber import Huber
from jaxsmooth.core.model.penalties import build_penalty_matrix
from jaxsmooth.core.numerics.huber import huber_psi
from jaxsmooth.core.numerics.linalg import invert

MIN_ROW_WEIGHT = 1e-3  # keeps both matrices invertible if a level has no inlier or no residual


class SandwichSolver(RobustSolver):
    """A parametric model keeps the coefficients of a constant scale, as `MASS::rlm` gives them."""

    def compute_precision_correction(self, solution: WorkingSolution) -> Gram:
        is_active = _has_unequal_noise(self, solution)
        return compute_sandwich_correction(self.family, self, solution, is_active)


def _has_unequal_noise(solver: Solver, solution: WorkingSolution) -> Array:
    """Whether a score test rejects a constant scale in the columns of a model without penalties."""
    solver, solution = lax.stop_gradient((solver, solution))
    u, leverage = _compute_residuals_and_leverage(solver, solution)
    scores = ROBUST_SCORE.build_working_rows(0 * u, u**2, leverage, solver.rows.counts)
    problem = WorkingProblem.from_rows(replace(solver.model, offset=None), scores)
    return problem.compute_evidence(jnp.zeros((1, 0)))[0] > MIN_EVIDENCE


def compute_sandwich_correction(
    family: Huber, solver: Solver, solution: WorkingSolution, is_active: Array
) -> Gram:
    """The change in C'WC that gives the covariance (B + S)⁻¹(M + scale·S)(B + S)⁻¹, if `is_active`.

    B is the curvature of the loss, and M the HC3 estimate of the score's variance. `solver` has no
    random effects.
    """
    model, weights = solver.model, solver.rows.total_weights
    u, leverage = _compute_residuals_and_leverage(solver, solution)
    is_active &= solution.dispersion > 0
    variance_ratio = jnp.where(is_active, solution.dispersion**2 / solution.scale, 1)
    psi = huber_psi(u, family.t) / jnp.maximum(1 - leverage, MIN_RESIDUAL_FRACTION)
    curvatures = weights * ((jnp.abs(u) <= family.t) + MIN_ROW_WEIGHT)
    variances = weights * (variance_ratio * psi**2 + MIN_ROW_WEIGHT)
    bread, meat, constant = (
        model.design.compute_gram(values).dense
        for values in (curvatures, variances, family.inlier_probability * weights)
    )
    # In this form a large penalty does not cancel.
    penalty = build_penalty_matrix(model.penalty, jnp.exp(solution.selected.params))
    difference = bread - meat
    change = difference @ invert(meat + penalty).inverse @ difference + bread + difference
    return Gram(jnp.where(is_active, change - constant, 0))


def _compute_residuals_and_leverage(
    solver: Solver, solution: WorkingSolution
) -> tuple[Array, Array]:
    """The residuals are in units of the robust scale."""
    model, rows = solver.model, solver.rows
    errors = rows.y - add_offset(model, model.design.matvec(solution.coefs))
    u = jnp.sqrt(rows.weights) * errors / jnp.where(solution.dispersion > 0, solution.dispersion, 1)
    return u, compute_leverage(model, solver.linearize(solution), solution.selected.params, False)
