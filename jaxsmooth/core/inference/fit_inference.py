"""Standard errors, degrees of freedom and tests of one fit, in the namespace of its arrays."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from jaxsmooth.core.estimation.solver import WorkingSolution
from jaxsmooth.core.inference.inverses import Inverse
from jaxsmooth.core.inference.layout import TermLayout
from jaxsmooth.core.inference.sensitivity import ConditionalFit, Sensitivity
from jaxsmooth.core.inference.smooth_tests import SmoothTest, run_variance_test, run_wald_test
from jaxsmooth.core.numerics.distributions import MAX_DF, compute_f_tail
from jaxsmooth.core.numerics.namespaces import (
    compute_whitening_matrix,
    decompose_symmetric,
    get_namespace,
    map_leading_axis,
)
from jaxsmooth.core.numerics.pytrees import AnyArray

Moments = Callable[[ConditionalFit], tuple[AnyArray, AnyArray]]  # estimates' means and variances


class TermTests(NamedTuple):
    """An entry for each term. A smooth's `num_df` is its rank, and its `statistic` is F·rank."""

    num_df: AnyArray
    den_df: AnyArray
    statistic: AnyArray
    p_value: AnyArray


class CoefficientTests(NamedTuple):
    se: AnyArray
    df: AnyArray
    statistic: AnyArray
    p_value: AnyArray


@dataclass(frozen=True, eq=False)
class FitInference:
    """`sensitivity` is None for independent rows. `targets` act on the leading coefficients."""

    layout: TermLayout
    solution: WorkingSolution
    inverse: Inverse
    residual_df: AnyArray
    sensitivity: Sensitivity | None

    @property
    def _xp(self) -> Any:
        return get_namespace(self.solution)

    @property
    def _has_estimated_variances(self) -> bool:
        return self.sensitivity is not None and self.sensitivity.axes.shape[1] > 0

    def compute_standard_errors(self, targets: AnyArray) -> AnyArray:
        variances = self.solution.scale * self.inverse.compute_variances(targets)
        return self._xp.sqrt(self._xp.maximum(variances, 1e-300))

    def compute_correction(
        self, compute_moments: Moments, has_group_effects: bool
    ) -> tuple[AnyArray, AnyArray]:
        """The degrees of freedom and a standard error factor for each estimate.

        The degrees of freedom of a variance v are 2v²/var(v) (Satterthwaite, 1946). The factor is 1
        unless `has_group_effects`. It then adds to v twice the variance of the mean that is due to
        the variance parameters: once for itself, and once for the bias of v (Prasad and Rao, 1990).
        """
        xp = self._xp
        if self.sensitivity is None or not self._has_estimated_variances:
            return xp.asarray(self.residual_df), xp.ones(())
        (_, variances), derivatives = self.sensitivity.differentiate(compute_moments)
        variances = xp.where(variances > 0, variances, 1)
        increase = 2 * xp.sum(derivatives[0] ** 2, axis=0) / variances if has_group_effects else 0.0
        return self._compute_satterthwaite_df(derivatives[1] / variances), xp.sqrt(1 + increase)

    def compute_target_df(self, targets: AnyArray) -> AnyArray:
        """The degrees of freedom of each row of `targets` times the coefficients."""
        df = self.compute_correction(partial(compute_target_moments, targets), False)[0]
        return self._xp.broadcast_to(df, len(targets))

    def test_coefficients(self, targets: AnyArray) -> CoefficientTests:
        """A t test that each row of `targets` times the coefficients is 0."""
        se, df = self.compute_standard_errors(targets), self.compute_target_df(targets)
        statistic = self._apply_targets(targets) / se
        return CoefficientTests(se, df, statistic, compute_t_p_value(statistic, df))

    def test_hypotheses(self, hypotheses: Sequence[AnyArray]) -> TermTests:
        """A Wald F test that each matrix of `hypotheses` times the coefficients is 0."""
        xp, num_df = self._xp, np.array([len(matrix) for matrix in hypotheses], float)
        parts = [self._compute_f_statistic(matrix) for matrix in hypotheses]
        den_df, statistic = xp.asarray(parts).reshape(-1, 2).T
        return TermTests(num_df, den_df, statistic, compute_f_tail(statistic, num_df, den_df))

    def compute_smooth_edf(self) -> AnyArray:
        """The effective degrees of freedom of each smooth component."""
        if not len(columns := self.layout.smooth_columns):
            return self._xp.zeros(0)
        edf = map_leading_axis(self.inverse.compute_degrees_of_freedom, self._xp.asarray(columns))[
            0
        ]
        if (reductions := self.solution.edf_reductions) is not None:
            edf = edf - (self._xp.asarray(reductions)[columns] * (columns >= 0)).sum(axis=1)
        return self._xp.maximum(edf, 0)

    def test_smooths(self) -> TermTests:
        """A test that each smooth component is zero."""
        xp, uses_variance_test = self._xp, np.array(self.layout.uses_variance_test, bool)
        columns, results = xp.asarray(self.layout.smooth_columns), [xp.zeros((3, 0))]
        for is_selected, run_test in [
            (~uses_variance_test, self._run_wald_test),
            (uses_variance_test, self._run_variance_test),
        ]:
            if is_selected.any():
                results.append(xp.stack(map_leading_axis(run_test, columns[is_selected])))
        order = np.argsort(np.argsort(uses_variance_test, kind="stable"))
        rank, statistic, p_value = xp.hstack(results)[:, order]
        return TermTests(rank, xp.full(len(order), self.residual_df), statistic, p_value)

    def _apply_targets(self, targets: AnyArray) -> AnyArray:
        return targets @ self.solution.coefs.dense[: targets.shape[1]]

    def _standardize_coefficients(self) -> AnyArray:
        return self.solution.coefs.dense / self._xp.sqrt(self.solution.scale + 1e-200)

    def _compute_satterthwaite_df(self, log_derivatives: AnyArray) -> AnyArray:
        """From the derivatives (f, ...) of log variances along the principal axes."""
        xp, layout = self._xp, self.layout
        # A contrast of the groups' means has `min_df`; the delta method can give fewer near σᵤ = 0.
        min_df = (
            xp.maximum(xp.min(layout.level_counts) - layout.nullity, 1) if layout.structures else 1
        )
        relative_variance = xp.sum(log_derivatives**2, axis=0)
        df = xp.where(
            relative_variance < 1e-9,
            np.inf,
            xp.maximum(2 / xp.maximum(relative_variance, 1e-9), min_df),
        )
        return xp.minimum(df, self.residual_df)

    def _compute_f_statistic(self, hypothesis: AnyArray) -> tuple[AnyArray, AnyArray]:
        """The denominator's degrees of freedom, by Fai and Cornelius (1996), and the statistic."""
        xp, (left, right), df = self._xp, self.inverse.multiply(hypothesis), self.residual_df
        covariance = (self.solution.scale + 1e-200) * left @ right.T
        if self.sensitivity is not None and self._has_estimated_variances:
            size = hypothesis.shape[1]
            center, derivatives = self.sensitivity.differentiate(
                lambda fit: fit.scale * hypothesis @ fit.inverse.dense[:size, :size] @ hypothesis.T
            )
            vectors = decompose_symmetric(center)[1]
            variances = xp.maximum(xp.sum(vectors * (center @ vectors), axis=0), 1e-300)
            log_derivatives = xp.sum(vectors * (derivatives @ vectors), axis=1) / variances
            df = _combine_degrees_of_freedom(self._compute_satterthwaite_df(log_derivatives))
        whitened = compute_whitening_matrix(covariance) @ self._apply_targets(hypothesis)
        return df, xp.mean(whitened**2)

    def _run_wald_test(self, columns: AnyArray) -> SmoothTest:
        variances, squares = self.inverse.decompose_curve(columns, self._standardize_coefficients())
        rank = self.inverse.compute_degrees_of_freedom(columns)[1]
        return run_wald_test(variances, squares, rank, self.residual_df)

    def _run_variance_test(self, columns: AnyArray) -> SmoothTest:
        (gram, inverse), block = self.inverse.to_posterior(), (slice(self.layout.size),) * 2
        gram = gram[block] if self.sensitivity is None else self.sensitivity.net_gram
        coefs = self._standardize_coefficients()
        return run_variance_test(inverse.dense[block], gram, columns, coefs, self.residual_df)


def compute_residual_df(has_scale: bool, n: AnyArray, edf: AnyArray) -> AnyArray:
    """The degrees of freedom of the scale; infinite where the family fixes it."""
    return get_namespace(n, edf).maximum(n - edf, 1) if has_scale else np.inf


def compute_t_p_value(statistic: AnyArray, df: AnyArray) -> AnyArray:
    """The two-sided tail probability of a t statistic."""
    return compute_f_tail(get_namespace(statistic).clip(statistic, -1e100, 1e100) ** 2, 1, df)


def compute_target_moments(targets: AnyArray, fit: ConditionalFit) -> tuple[AnyArray, AnyArray]:
    """The `Moments` of `targets` times the leading coefficients."""
    size = targets.shape[1]
    variances = (targets @ fit.inverse.dense[:size, :size] * targets).sum(axis=1)
    return targets @ fit.coefs.dense[:size], fit.scale * variances


def _combine_degrees_of_freedom(df: AnyArray) -> AnyArray:
    """The df of the F distribution whose mean is that of the mean of squared t variables."""
    xp = get_namespace(df)
    combined = 2 + 1 / xp.mean(1 / (xp.clip(df, 2 + 1e-9, MAX_DF) - 2))
    combined = xp.where(df.min() <= 2, xp.minimum(df.max(), 2), combined)
    return xp.where(df.min() == np.inf, np.inf, combined)
