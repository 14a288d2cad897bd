"""`fit` and `Fit`: additive and mixed models from a formula."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from jaxsmooth.analysis import criterion, fit_summary, prediction, term_tests
from jaxsmooth.analysis.diagnostics import basis_check, fit_influence
from jaxsmooth.analysis.diagnostics.influence import Influence
from jaxsmooth.analysis.dispersion import build_coefficient_table, predict_sigma
from jaxsmooth.analysis.summary import Summary
from jaxsmooth.analysis.variances import profile
from jaxsmooth.analysis.variances.blups import compute_blup
from jaxsmooth.analysis.variances.heritability import compute_heritability
from jaxsmooth.core.families.base import Family
from jaxsmooth.core.families.links import Link
from jaxsmooth.core.model.matrix_model import Model
from jaxsmooth.core.numerics.status import Status
from jaxsmooth.data.columns import Data
from jaxsmooth.data.covariances import Covariances
from jaxsmooth.data.encoder import Weights
from jaxsmooth.data.label_checks import check_levels
from jaxsmooth.fitting.dispersion import replace_rows
from jaxsmooth.fitting.estimate import Estimate
from jaxsmooth.fitting.model_builder import ModelBuilder
from jaxsmooth.fitting.preparation import prepare_model
from jaxsmooth.fitting.settings import FitSettings
from jaxsmooth.models.analysis_methods import AnalysisMethods
from jaxsmooth.models.base import BaseFit
from jaxsmooth.models.immutable import cached_result, copy_result
from jaxsmooth.models.specification import Specification
from jaxsmooth.resampling.fitted_models import FormulaModel
from jaxsmooth.resampling.variance_test import VarianceTest, run_variance_test
from jaxsmooth.serialization.storage import Saved

_WARNINGS = {
    Status.NOT_CONVERGED: "The fit did not converge, so do not rely on it. Try a smaller k, fewer "
    "random terms, or a fixed lam.",
    Status.SEPARATED: "The predictors separate the responses, or a group of counts is all zero, so "
    "some coefficients have no finite estimate. Merge or drop those levels, or make them random.",
}


def fit(
    formula: str,
    data: Data,
    method: str | None = None,
    family: str | Family = "gaussian",
    link: str | Link | None = None,
    lam: float | Sequence[float] | ArrayLike | None = None,
    weights: Weights = None,
    *,
    t: float = 1.5,
    quantile: float | None = None,
    optimizer: Any = None,
    quadrature_points: int | None = None,
    covariances: Covariances = None,
    correlation: str | None = None,
    dispersion: str | None = None,
    select: bool = False,
) -> Fit:
    """Fit penalized splines, parametric terms and random effects.

    The model is link(E y) = Xβ + Σ fⱼ(xⱼ) + Zb, with the roughness of each fⱼ penalized by λⱼ.

    Args:
        formula: Such as `"y ~ s(x, k=20) + te(a, b) + C(f) + w + (1 + t | id)"`.
        data: A pandas or polars DataFrame, a pyarrow Table, or a dict of arrays of shape (n,).
        method: The criterion for λ and the variances: "reml", "ml", "gcv" or "loocv". The
            default is "ml" for a generalized mixed model without smooths, and else "reml".
        family: "gaussian", "huber", "binomial", "poisson", "gamma", "negbin", "student", "beta",
            "tweedie", "quasipoisson", "quasibinomial", "quantile" or a `core.Family`.
        link: A link's name or a `core.Link`. The default depends on the family.
        lam: Fixed smoothing parameters: a number, or one for each penalty, (J,).
        weights: A column name or an array (n,) of precisions, or of a binomial's numbers of trials,
            which the response `cbind(successes, failures)` also gives.
        t: Huber's threshold, in robust standard deviations.
        quantile: The probability of `family="quantile"`, between 0 and 1. The default is 0.5.
        optimizer: An optax optimizer to use instead of Newton's method.
        correlation: `"ar1(time)"` or `"ar1(time | id)"`, for Gaussian errors that have the
            correlation ρ^|t − s| at times t and s of one series. ρ is estimated.
        dispersion: A formula such as `"~ s(x) + f"` for the logarithm of the errors' standard
            deviation, in the families "gaussian" and "huber".
        select: Whether each smooth gets a second penalty, on its null space, so that the fit can
            remove the term.
        quadrature_points: glmer's nAGQ, for a generalized mixed model without smooths: 0 for the
            joint mode, 1 for the Laplace approximation, or more for adaptive quadrature over one
            grouping factor. The default is 1, or 25 where that is clearly biased.
        covariances: Known covariances between levels, such as `{"id": kinship}`. Each is a positive
            semi-definite DataFrame with the levels, with or without data, as index and columns.

    Returns:
        The fitted model.

    Example:
        >>> from jaxsmooth import datasets
        >>> round(fit("accel ~ s(times, k=20)", datasets.load("mcycle")).edf, 3)
        12.785
    """
    return Fit._from_builder(
        *prepare_model(
            formula,
            data,
            method,
            family,
            link,
            lam,
            weights,
            t=t,
            quantile=quantile,
            optimizer=optimizer,
            quadrature_points=quadrature_points,
            covariances=covariances,
            correlation=correlation,
            dispersion=dispersion,
            select=select,
        )
    )


class Fit(BaseFit, AnalysisMethods, Saved, kind="fit"):
    """The result of `js.fit`, for n rows and p coefficients. It returns copies, and is immutable.

    Attributes:
        formula: The formula's text.
        method: The criterion that selected λ and the variances.
        quadrature_points: Those that the fit used; 0 at the joint mode.
        family: The family's name.
        status: "converged", "boundary", "not-converged" or "separated".
        edf: The effective degrees of freedom.
        sigma: The error standard deviation or robust scale; 1 if the family has no scale.
        loglik: The log-likelihood, restricted unless `method` is "ml".
        dispersion: The family's dispersion parameter.
    """

    _fitted_model: FormulaModel

    def __init__(self, estimate: Estimate) -> None:
        super().__init__(FormulaModel(estimate))
        self._estimate = estimate
        self.method: str = estimate.settings.method
        self.quadrature_points = estimate.settings.estimator.options.quadrature_points
        self.family: str = estimate.family.name
        self.loglik = float(estimate.solution.loglik)
        self.dispersion = estimate.dispersion

    @classmethod
    def _from_builder(cls, builder: ModelBuilder, settings: FitSettings) -> Self:
        estimate = Estimate.from_data(builder, settings)
        if message := _WARNINGS.get(Status(int(estimate.solution.status))):
            warnings.warn(message, RuntimeWarning, stacklevel=3)
        return cls(estimate)

    @cached_result
    def covariance(self) -> pd.DataFrame:
        """The Bayesian covariance of `coef`, conditional on λ and the variances, (p, p)."""
        return self._fitted_model.covariance

    @cached_result
    def lam(self) -> pd.Series:
        """λ for each smooth's penalties, then σ²/variance for each scalar random term, (J,)."""
        return pd.Series(self._estimate.lam, self._estimate.builder.lam_names, name="lam")

    @cached_result
    def theta(self) -> np.ndarray:
        """The correlated random terms' relative Cholesky factors, by columns, as in lme4."""
        return self._estimate.factor_entries[len(self.lam) :]

    @property
    def family_parameters(self) -> dict[str, float]:
        """The parameters besides `dispersion`, such as Student's "df" and Tweedie's "power"."""
        return {name: float(value) for name, value in self._estimate.family.parameters.items()}

    @property
    def residual_correlation(self) -> float | None:
        """ρ of AR(1) errors, for one unit of time, or for one step of dates; else None."""
        series, residual = self._estimate.builder.series, self._estimate.solution.residual
        return None if series is None else float(series.spec.to_correlation(residual))

    @property
    def deviance_residuals(self) -> pd.Series:
        """The signed square roots of the rows' deviances, (n,); decorrelated for AR(1) errors."""
        model = self._fitted_model
        return model.label_rows(model.compute_deviance_residuals(), "deviance_residuals")

    @cached_property
    def deviance(self) -> float:
        """The total deviance; for Gaussian errors, the weighted residual sum of squares."""
        return float(self._estimate.deviances.sum())

    @property
    def leverage(self) -> pd.Series:
        """The diagonal of the hat matrix, (n,)."""
        return self._fitted_model.label_rows(self._estimate.leverage, "leverage")

    @cached_result
    def terms(self) -> pd.DataFrame:
        """Each curve's `edf`, and `ref_df`, `statistic` and `p_value` of a test that it is zero.

        The test is `summary.gam`'s, but overlapping smooths always get its Wald test.
        `statistic` is on the χ² scale: mgcv's F times `ref_df`.
        """
        return term_tests.build_term_table(self._estimate)

    @cached_property
    def aic(self) -> float:
        """−2·log-likelihood at the fitted values, plus 2 for each edf and estimated dispersion.

        With random effects and no smooth it is lme4's: −2·`loglik`, plus 2 for each coefficient
        and variance parameter. Huber's loss has no likelihood, and gives NaN.
        """
        return criterion.compute_aic(self._estimate)

    @cached_result
    def model(self) -> Model:
        """The design and penalties, for `core.solve` and the `core` criteria."""
        return Model.from_working_model(self._estimate.builder.build_complete_model())

    @cached_property
    def spec(self) -> Specification:
        """The model as pure JAX functions, with this fit's knots, levels and constraints."""
        estimate = self._estimate
        return Specification(estimate.builder, estimate.settings, estimate)

    def predict(
        self, new: Data | None = None, *, scale: str = "response", random: bool = True
    ) -> np.ndarray:
        """Predict the mean response.

        Args:
            new: m rows of predictors. The default is the fitted data.
            scale: "response", or "link" for the linear predictor.
            random: Whether to include the random effects. Those of a new group are 0.

        Returns:
            The predictions, (m,); NaN where a predictor is missing.
        """
        return self._fitted_model.predict(new, scale, random)

    def predict_sigma(self, new: Data | None = None) -> np.ndarray:
        """Predict the errors' standard deviation, or robust scale, at unit weight.

        Args:
            new: m rows of the `dispersion` formula's predictors, or without one of the mean's. The
                default is the fitted data.

        Returns:
            The values, (m,); NaN where a predictor is missing.
        """
        return predict_sigma(self._estimate, new)

    @property
    def dispersion_coef(self) -> pd.DataFrame:
        """The `dispersion` formula's "estimate", "se", "statistic" and "p_value" by coefficient."""
        return build_coefficient_table(self._estimate)

    def interval(
        self,
        new: Data | None = None,
        kind: str = "confidence",
        level: float = 0.95,
        deriv: int = 0,
        *,
        scale: str = "response",
        random: bool = True,
        term: str | None = None,
        wrt: str | None = None,
        weights: str | ArrayLike | pd.Series = 1.0,
    ) -> pd.DataFrame:
        """Compute intervals for the curve, or for the coefficients.

        Args:
            new: m rows of predictors. Without it, the intervals are for the p coefficients.
            kind: "confidence"; "simultaneous", over all m rows; or "prediction", for a new y.
            level: The coverage probability.
            deriv: The order of the derivative in the smoothed variable, on the link scale.
            scale: "response" or "link".
            random: Whether to include the random effects.
            term: A smooth such as "s(x)", for its partial effect on the link scale. `new` then
                needs only that term's columns.
            wrt: The variable to differentiate in, if several are smoothed.
            weights: The weights of new responses: a number, a column of `new`, an array (m,), or a
                Series matched by index. A row with a missing weight gets NaN.

        Returns:
            m or p rows, with the columns "estimate", "se", "lower" and "upper".
        """
        target = prediction.PredictionTarget(deriv, scale, random, term, wrt)
        return prediction.compute_interval(self._estimate, new, kind, level, target, weights)

    def blup(self, term: str | None = None, se: bool = False) -> pd.DataFrame | pd.Series:
        """Compute the best linear unbiased predictions of random effects.

        Args:
            term: A grouping factor, random term or smooth. It is optional if there is only one.
            se: Whether to return their conditional standard errors instead. As in lme4, those of
                groups are conditional on the other coefficients.

        Returns:
            A DataFrame (levels, effects), or a Series of a smooth's penalized coefficients u.
        """
        return copy_result(compute_blup(self._fitted_model, self._estimate, term, se))

    def variance_components(self, level: float | None = 0.95) -> pd.DataFrame:
        """Tabulate the standard deviations and correlations of the penalties, groups and residual.

        The likelihood is the restricted one, with every λ free, unless `method` is "ml", whose
        intervals are too short with few groups.

        Args:
            level: The coverage of the profile-likelihood intervals, or None to skip them.

        Returns:
            A row for each component. "variance" is the variance or covariance, and "lower" and
            "upper" are the limits for "estimate".
        """
        return copy_result(profile.build_component_table(self._estimate, level))

    def heritability(self, term: str | None = None, level: float | None = 0.95) -> pd.Series:
        """Compute a grouping factor's share of the random and residual variance of an average row.

        It is the heritability if the factor has a kinship matrix, and else the intraclass
        correlation. For other families than the Gaussian it is on the link scale.

        Args:
            term: A grouping factor. By default the only one, or that with a known covariance.
            level: The coverage of the profile-likelihood interval, or None to skip it.

        Returns:
            "estimate", "lower" and "upper".
        """
        return compute_heritability(self._estimate, term, level)

    def check_k(self, permutations: int = 400, seed: int = 0) -> pd.DataFrame:
        """Test whether each smooth's basis size `k` is large enough.

        Args:
            permutations: The number of permutations of the residuals.
            seed: The seed of the permutations.

        Returns:
            A row for each smooth. "k_index" is below 1 if neighboring residuals are correlated. If
            its "p_value" is small and "edf" is near its limit "k_prime", double k.
        """
        residuals = self.deviance_residuals.to_numpy()
        return basis_check.check_k(self._estimate, residuals, permutations, seed)

    def test_variance(
        self, term: str | None = None, simulations: int = 2000, seed: int = 0, **options: Any
    ) -> VarianceTest:
        """Test that a smooth is only its unpenalized part, or that a random term's variance is 0.

        Args:
            term: Such as "s(x)" or "1 | id". It is optional if there is only one variance.
            simulations: The number of data sets drawn from the null model. Both models are
                refitted to each by REML, or by this fit's ML if it has quadrature points.
            seed: The seed of the simulations.
            **options: Options of `batch.run`.

        Returns:
            The likelihood-ratio `statistic`, its `p_value`, and `simulated`, (simulations,).
        """
        return run_variance_test(self._estimate, term, simulations, seed, **options)

    def influence(self, new: Data | None = None) -> Influence:
        """Differentiate the fit in each row's count, without refitting.

        With random effects the standard errors treat groups as independent. With several grouping
        factors they are NaN.

        Args:
            new: m rows at which to differentiate the population's curve too, on the link scale.

        Returns:
            The derivatives `coef` (n, p), `log_lam` (n, J), `sigma` (n,) and `curve` (n, m), and
            the infinitesimal-jackknife standard errors `se` (p,) and `curve_se` (m,).
        """
        return fit_influence.compute_influence(self._estimate, new)

    def summary(self) -> Summary:
        """Summarize the fit.

        Returns:
            Its statistics, tests and variance components, printable as text or HTML.
        """
        return fit_summary.summarize_fit(self._fitted_model, self._estimate)

    def criterion(
        self, log_lam_grid: ArrayLike | None = None, term: str | None = None
    ) -> pd.Series:
        """Evaluate the criterion that `method` minimizes along one λ, with the others fixed.

        For Huber's loss it is computed on this fit's pseudo-data. For the other families the
        coefficients are refitted at each λ, at the fitted dispersion.

        Args:
            log_lam_grid: Natural logarithms of λ, (g,). The default is a grid for this term.
            term: A label of `lam`. It is optional if there is only one.

        Returns:
            The values, (g,), indexed by log λ. The name is "reml" or "ml" (minus the
            log-likelihood), "gcv", "ubre" or "loocv".
        """
        return criterion.compute_criterion_curve(self._estimate, log_lam_grid, term)

    def refit(self, data: Data, weights: Weights = None) -> Fit:
        """Fit the same bases, knots and penalties to other data, estimating λ and variances again.

        Args:
            data: Rows with the formula's variables.
            weights: As in `js.fit`. It is required after a fit with an array of weights.

        Returns:
            The new fit.
        """
        encoder, frame = self._fitted_model.encoder.encode_for_refit(data, weights)
        check_levels(encoder, previous=self._fitted_model.encoder)
        estimate = self._estimate
        return Fit._from_builder(replace_rows(estimate.builder, encoder, frame), estimate.settings)

    def plot(self, *args: Any, **options: Any) -> Any:
        """Call `jaxsmooth.plot.fit` on this fit, with `args` and `options`."""
        from jaxsmooth import plot

        return plot.fit(self, *args, **options)

    def __repr__(self) -> str:
        details = f"{self.family}, {self.method}, edf {self.edf:.4g}, {self.status}"
        return f"<Fit: {self.formula}; {details}>"

    def _dump_state(self) -> dict[str, Any]:
        return self._estimate.to_state()

    @classmethod
    def _load_state(cls, state: dict[str, Any]) -> Self:
        return cls(Estimate.from_state(state))
