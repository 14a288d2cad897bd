"""Fisher scoring for log σ: the squared residuals as a weighted least-squares problem.

With u a standardized residual and h its leverage, the score of log σ is u² − (1 − h), which makes
the estimate the REML one (Smyth, 2002). A robust fit clips u²/(1 − h), as in Huber's proposal 2.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsmooth.core.design.observations import Observations
from jaxsmooth.core.estimation.criteria import compute_edf_and_rss, compute_gaussian_criterion
from jaxsmooth.core.factorizations.dense import DenseFactorization, build_dense_factorization
from jaxsmooth.core.model.cross_products import Totals
from jaxsmooth.core.model.working_model import WorkingModel

MIN_EVIDENCE = 3.1  # of `compute_evidence`: the normal deviate of a test at the level 0.001
MIN_RESIDUAL_FRACTION = 1e-6  # of 1 − h, so that an interpolated row has a positive weight


class SquareScore(NamedTuple):
    """The score min(u², bound) − mean, with its moments for a standard normal u."""

    bound: float
    mean: float
    slope: float  # minus the derivative of its expectation in log σ
    variance: float

    @classmethod
    def from_threshold(cls, threshold: float) -> "SquareScore":
        bound, inside = threshold**2, math.erf(threshold / math.sqrt(2))
        edge = threshold * math.exp(-bound / 2) * math.sqrt(2 / math.pi)
        second, fourth = inside - edge, 3 * inside - (bound + 3) * edge
        mean = second + bound * (1 - inside)
        return cls(bound, mean, 2 * second, fourth + bound**2 * (1 - inside) - mean**2)

    @property
    def information(self) -> float:
        """A row's information about log σ."""
        return self.slope**2 / self.variance

    def build_working_rows(
        self, eta: Array, squares: Array, leverage: Array, counts: Array
    ) -> Observations:
        """The rows, of known scale 1, whose penalized fit is the next η. `squares` is u²."""
        fraction = jnp.maximum(1 - leverage, MIN_RESIDUAL_FRACTION)
        score = jnp.minimum(squares / fraction, self.bound) - self.mean
        y = eta + jnp.where(counts == 0, 0, score) / self.slope
        return Observations(y, self.information * fraction, counts)


GAUSSIAN_SCORE = SquareScore(math.inf, 1.0, 2.0, 2.0)
ROBUST_SCORE = SquareScore.from_threshold(1.5)


class WorkingProblem(NamedTuple):
    """One step of Fisher scoring, as a function of the smoothing parameters of log σ."""

    factor: DenseFactorization
    rows: Observations

    @classmethod
    def from_rows(cls, model: WorkingModel, rows: Observations) -> "WorkingProblem":
        return cls(build_dense_factorization(model, rows)[0], rows)

    def compute_criterion(self, params: Array) -> Array:
        """Minus the restricted log-likelihood."""
        totals = Totals.from_observations(self.rows)
        return compute_gaussian_criterion("reml", self.factor, totals, params, jnp.ones(()))

    def compute_evidence(self, grid: Array) -> Array:
        """Score tests of a constant σ at each row of parameters in `grid`, as normal deviates.

        They use the scores' sample variance, so outliers and heavy tails do not inflate them. The
        χ² statistics are transformed as Wilson and Hilferty (1931) do.
        """
        y, weights = self.rows.y, self.rows.total_weights
        total = weights @ (y - weights @ y / jnp.sum(weights)) ** 2 + 1e-100

        def compute_deviate(params: Array) -> Array:
            df = jnp.maximum(compute_edf_and_rss(self.factor, params)[0] - 1, 1)
            explained = jnp.maximum(1 - self.factor.summarize(params).penalized_rss / total, 0)
            statistic, variance = (jnp.sum(self.rows.counts) - 1) * explained, 2 / (9 * df)
            return (jnp.cbrt(statistic / df) - 1 + variance) / jnp.sqrt(variance)

        return jnp.nan_to_num(lax.map(compute_deviate, grid), nan=-jnp.inf)


def compute_leverage(model: WorkingModel, rows: Observations, params: Array, ml: bool) -> Array:
    """The derivative of the likelihood's log-determinant in each row's log weight, per count."""
    factor, _ = build_dense_factorization(model, rows)
    inverse = jax.grad(lambda gram: factor.with_gram(gram).summarize(params, ml).logdet)
    return rows.weights * model.design.compute_quadratic_forms(inverse(factor.products.gram))
