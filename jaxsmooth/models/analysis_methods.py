"""The methods of `Fit` that test its terms, compare its predictions and check its residuals."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from jaxsmooth.analysis import term_tests
from jaxsmooth.analysis.diagnostics.autocorrelation import compute_autocorrelation
from jaxsmooth.analysis.diagnostics.concurvity import compute_concurvity
from jaxsmooth.analysis.diagnostics.goodness_of_fit import GoodnessOfFit, compute_goodness_of_fit
from jaxsmooth.analysis.effects import contrasts, posterior, tables
from jaxsmooth.analysis.effects.reference_grid import GridValues, Names, build_marginal_means
from jaxsmooth.data.columns import Data
from jaxsmooth.fitting.estimate import Estimate
from jaxsmooth.fitting.protocols import FittedModel


class AnalysisMethods:
    """A base class of `Fit`, which sets the two attributes."""

    _estimate: Estimate
    _fitted_model: FittedModel

    @cached_property
    def _goodness_of_fit(self) -> GoodnessOfFit:
        return compute_goodness_of_fit(self._estimate)

    @property
    def residual_df(self) -> float:
        """The number of rows minus `edf`."""
        return self._goodness_of_fit.residual_df

    @property
    def null_deviance(self) -> float:
        """The deviance of the model with only the intercept, if there is one, and the offset."""
        return self._goodness_of_fit.null_deviance

    @property
    def deviance_explained(self) -> float:
        """1 − deviance/`null_deviance`."""
        return self._goodness_of_fit.deviance_explained

    @property
    def r_squared(self) -> float:
        """The share of the weighted sum of squares about the mean that `fitted` explains."""
        return self._goodness_of_fit.r_squared

    @property
    def adjusted_r_squared(self) -> float:
        """R² with each sum of squares divided by its degrees of freedom: mgcv's `r.sq`."""
        return self._goodness_of_fit.adjusted_r_squared

    def anova(self, type: int = 3) -> pd.DataFrame:
        """Test that each parametric term is zero, by a Wald test. The coding does not matter.

        Args:
            type: 3 tests a term with all the others present: a main effect is averaged over the
                factors that it interacts with, and taken at 0 of numeric variables. 2 tests it
                without the terms that contain it, as car's `Anova` does.

        Returns:
            A row for each term, with "num_df", "den_df", "statistic" and "p_value". With dependent
            rows, "den_df" is Satterthwaite's. The statistic is F, or χ² if the rows are independent
            and the family fixes the scale. The smooths' tests are in `terms`.

        Example:
            >>> import jaxsmooth as js
            >>> fit = js.fit("Reaction ~ C(Days) + Subject", js.datasets.load("sleepstudy"))
            >>> fit.anova().loc["C(Days)"].round(1).tolist()
            [9.0, 153.0, 18.7, 0.0]
        """
        return term_tests.build_parametric_table(self._estimate, type)

    def marginal_means(
        self,
        factor: Names,
        by: Names | None = None,
        *,
        at: GridValues | None = None,
        level: float = 0.95,
        scale: str = "response",
    ) -> pd.DataFrame:
        """Compute the population's mean at each level of a factor, as emmeans does.

        The linear predictor is averaged with equal weights over the other factors' levels, with
        numeric columns at their means. One with two distinct values is treated as a factor.

        Args:
            factor: A column, or several whose levels are crossed.
            by: Columns, for each of whose levels the means are repeated.
            at: The values of some columns, such as `{"age": [8, 14]}`, instead of the defaults.
            level: The coverage probability.
            scale: "link", or "response" for the inverse link of that average.

        Returns:
            "estimate", "se", "lower", "upper" and "df", indexed by `by` and then `factor`.

        Example:
            >>> import jaxsmooth as js
            >>> fit = js.fit("Reaction ~ C(Days) + Subject", js.datasets.load("sleepstudy"))
            >>> fit.marginal_means("Days", at={"Days": [0, 9]})["estimate"].round(1).to_dict()
            {0: 256.7, 9: 350.9}
        """
        means = build_marginal_means(self._fitted_model, factor, by, at).rows
        return tables.tabulate_means(self._estimate, contrasts.select_scale(means, scale), level)

    def pairwise(
        self,
        factor: Names,
        by: Names | None = None,
        *,
        at: GridValues | None = None,
        adjust: str = "tukey",
        level: float = 0.95,
        scale: str = "link",
    ) -> pd.DataFrame:
        """Compare each pair of `marginal_means`.

        Args:
            factor: A column, or several whose levels are crossed.
            by: Columns, within each of whose levels the means are compared.
            at: As in `marginal_means`.
            adjust: "tukey", "bonferroni" or "none", for the intervals and p-values of each level
                of `by`.
            level: The coverage probability.
            scale: "link", or "response" for differences of means, by the delta method.

        Returns:
            The columns of `contrast`, indexed by `by` and then a label such as "a - b".

        Example:
            >>> import jaxsmooth as js
            >>> fit = js.fit("Reaction ~ C(Days) + Subject", js.datasets.load("sleepstudy"))
            >>> fit.pairwise("Days")["estimate"].head(2).round(1).to_dict()
            {'0 - 1': -7.8, '0 - 2': -8.7}
        """
        means = build_marginal_means(self._fitted_model, factor, by, at)
        rows = contrasts.build_pairs(means, scale, tables.get_parameter_summary(self._estimate))
        return tables.tabulate_pairs(self._estimate, rows, means.level_count, adjust, level)

    def contrast(
        self,
        new_a: Data,
        new_b: Data,
        kind: str = "confidence",
        level: float = 0.95,
        *,
        scale: str = "link",
        **options: Any,
    ) -> pd.DataFrame:
        """Compute the population's curve at `new_a` minus that at `new_b`.

        Args:
            new_a: m rows of predictors, or one. Grouping columns are not read.
            new_b: m rows, which are paired with those of `new_a` by position, or one.
            kind: "confidence", or "simultaneous" for intervals and p-values over all m rows.
            level: The coverage probability.
            scale: "link", or "response" for a difference of means, by the delta method.
            **options: `deriv`, `term` and `wrt`, as in `interval`.

        Returns:
            m rows of "estimate", "se", "lower", "upper", "df", the t "statistic" and "p_value".

        Example:
            >>> import jaxsmooth as js
            >>> fit = js.fit("Reaction ~ C(Days)", js.datasets.load("sleepstudy"))
            >>> fit.contrast({"Days": [1, 9]}, {"Days": 0})["estimate"].round(1).tolist()
            [7.8, 94.2]
        """
        parameters = tables.get_parameter_summary(self._estimate)
        rows = contrasts.build_contrast(
            self._fitted_model, new_a, new_b, scale, parameters, **options
        )
        return tables.tabulate_contrast(self._estimate, rows, kind, level)

    def design_matrix(self, new: Data | None = None) -> pd.DataFrame:
        """Evaluate the columns X that `coef` multiplies, as mgcv's `type="lpmatrix"` does.

        Args:
            new: m rows of predictors. The default is the fitted data.

        Returns:
            X, (m, p). X·coef is the linear predictor without the offset and the random effects,
            and X·covariance·X' is its covariance. A row with a missing value is NaN.
        """
        return posterior.build_design_matrix(self._estimate, new)

    def sample_posterior(
        self,
        new: Data | None = None,
        draws: int = 1000,
        seed: int = 0,
        *,
        scale: str = "response",
        random: bool | None = None,
    ) -> np.ndarray:
        """Draw the mean at new rows from the normal posterior, at the fitted λ and variances.

        Args:
            new: m rows of predictors. The default is the fitted data.
            draws: The number of draws.
            seed: The seed of the draws.
            scale: "response" or "link".
            random: Whether to include the random effects. The default is True if `new` has their
                columns. Those of a new group are drawn from their prior.

        Returns:
            The draws, (draws, m); NaN where a predictor is missing.
        """
        return posterior.sample_posterior(self._estimate, new, draws, seed, scale, random)

    def autocorrelation(
        self, max_lag: int | None = None, time: Any = None, by: Any = None
    ) -> pd.DataFrame:
        """Compute the autocorrelation of `deviance_residuals`, within series of rows.

        Args:
            max_lag: The largest lag, in rows. The default is 10·log₁₀ n.
            time: A column that the formula uses, or a vector (n,), which orders the rows. The
                default is the time of AR(1) errors, or else the rows' order.
            by: The series, in the same forms. The default is those of AR(1) errors, or else the
                finest grouping factor, or else one series.

        Returns:
            A row for each lag, with "estimate", its "se" for independent errors, and "pair_count".
        """
        return compute_autocorrelation(self._fitted_model, max_lag, time, by)

    def concurvity(self) -> pd.DataFrame:
        """Measure how much of each smooth the parametric terms and other smooths can reproduce.

        Returns:
            A row for each smooth, with shares of its sum of squares from 0 to 1: "observed" for
            the fitted curve, and "worst" for any curve in its basis.
        """
        return compute_concurvity(self._estimate)
