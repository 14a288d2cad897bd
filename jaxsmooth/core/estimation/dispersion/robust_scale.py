"""Huber's loss with a scale that varies between rows."""

import jax.numpy as jnp
from jax import Array

from jaxsmooth.core.design.design_matrix import Gram
from jaxsmooth.core.design.observations import Observations
from jaxsmooth.core.estimation.dispersion.alternating import AlternatingSolver
from jaxsmooth.core.estimation.dispersion.sandwich import compute_sandwich_correction
from jaxsmooth.core.estimation.dispersion.scoring import MIN_EVIDENCE, ROBUST_SCORE
from jaxsmooth.core.estimation.log_sigma import DispersionSolution
from jaxsmooth.core.estimation.robust import RobustSolver
from jaxsmooth.core.estimation.solver import WorkingSolution
from jaxsmooth.core.families.huber import Huber, ScaleModel
from jaxsmooth.core.numerics.status import Status

MAX_TIED_FRACTION, MIN_TIED_ROWS = 0.15, 4


class RobustScaleSolver(AlternatingSolver):
    """The scores give the shape of the scale, and the residuals' median gives its level."""

    family: Huber

    mean_solver_class = RobustSolver
    score = ROBUST_SCORE

    def should_model_dispersion(self, solution: WorkingSolution, evidence: Array) -> Array:
        is_required = (
            self.model.dispersion is not None or self.family.scale_model is ScaleModel.SMOOTH
        )
        is_usable = (solution.status < Status.RANK_DEFICIENT) & (solution.dispersion > 0)
        return is_usable & (
            is_required | ((evidence > MIN_EVIDENCE) & ~_has_dominant_value(self.rows))
        )

    def estimate_scale(
        self, solution: WorkingSolution, log_sigma: DispersionSolution
    ) -> WorkingSolution:
        return solution

    def compute_precision_correction(self, solution: WorkingSolution) -> Gram | None:
        """Sandwich standard errors, since a smooth scale cannot follow a jump in the noise."""
        if solution.log_sigma is None or self.model.has_random_effects:
            return None
        is_varying = solution.log_sigma.is_active & (solution.log_sigma.edf > 1.5)
        solver = self.build_mean_solver(solution.log_sigma)
        return compute_sandwich_correction(self.family, solver, solution, is_varying)


def _has_dominant_value(rows: Observations) -> Array:
    """Whether many responses are equal, as ratings are. A local scale would tend to 0 at them."""
    is_present = rows.counts > 0
    ordered = jnp.sort(jnp.where(is_present, rows.y, jnp.nan))
    lag = jnp.maximum(MAX_TIED_FRACTION * jnp.sum(is_present), MIN_TIED_ROWS).astype(int)
    lagged = ordered.at[jnp.arange(len(ordered)) + lag].get(mode="fill", fill_value=jnp.nan)
    return jnp.any(ordered == lagged)
