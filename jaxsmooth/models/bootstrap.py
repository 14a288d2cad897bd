"""`Bootstrap`: the result of `fit.bootstrap()`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self

import pandas as pd

from jaxsmooth.analysis.effects import contrasts
from jaxsmooth.analysis.effects.reference_grid import GridValues, Names, build_marginal_means
from jaxsmooth.analysis.summary import Summary
from jaxsmooth.models.replicates import Replicates
from jaxsmooth.resampling import estimands
from jaxsmooth.resampling.bootstrap import BootstrapRefits
from jaxsmooth.resampling.bootstrap_intervals import (
    build_contrast_table,
    build_estimands,
    build_interval_table,
    get_parameter_summary,
    resolve_method,
    summarize_bootstrap,
)
from jaxsmooth.resampling.plan import ResamplingPlan
from jaxsmooth.serialization import schema
from jaxsmooth.serialization.storage import Saved


class Bootstrap(Replicates[BootstrapRefits], Saved, kind="bootstrap"):
    """The B replicates of `fit.bootstrap()`. Failed ones contain NaN, and `status` gives the cause.

    Attributes:
        fit: The original fit.
        scheme: The name of the resampling scheme.
        seed: The seed of the samples.
    """

    _has_group_intervals = False

    def __init__(self, fit: Any, refits: BootstrapRefits) -> None:
        super().__init__(fit, refits)
        self.scheme, self.seed = refits.plan.name, refits.seed

    def interval(
        self,
        new: Any = None,
        kind: str = "confidence",
        level: float = 0.95,
        deriv: int = 0,
        *,
        method: str | None = None,
        statistic: Callable[[estimands.Replicate], Any] | None = None,
        **options: Any,
    ) -> pd.DataFrame:
        """Compute intervals for the population's curve, the coefficients or a statistic.

        The "adjusted" interval is estimate ± t·se on the link scale, where se² is the replicates'
        variance, corrected for its small-sample bias, plus the expected squared smoothing bias.
        The degrees of freedom of t depend on the estimand. For ridge it is the interval of k = 0.

        Args:
            new: m rows of predictors. Without it, the intervals are for the p coefficients.
            kind: "confidence", or with the "adjusted" method, "prediction" or "simultaneous".
            level: The coverage probability.
            deriv: The order of the curve's derivative.
            method: "adjusted", "percentile", "basic", "normal", "studentized" or "bca". The default
                is "adjusted", or "percentile" for a `statistic`.
            statistic: A JAX function that returns a number, an array or a dict of them. Its
                argument has `coef`, `lam`, `edf`, `sigma`, `components` and, with `new`, `curve`.
            **options: `scale`, `term` and `wrt`, as in `Fit.interval`.

        Returns:
            A row for each estimand, with the columns "estimate", "se", "lower" and "upper".
        """
        method = resolve_method(method, is_linear=statistic is None)
        targets = build_estimands(self._refits, new, kind, deriv, method, statistic, options)
        return build_interval_table(self._refits, targets, method, kind, level)

    def contrast(
        self,
        new_a: Any,
        new_b: Any,
        kind: str = "confidence",
        level: float = 0.95,
        *,
        scale: str = "link",
        method: str | None = None,
        **options: Any,
    ) -> pd.DataFrame:
        """Compute intervals for the population's curve at `new_a` minus that at `new_b`.

        Args:
            new_a: m rows of predictors, or one.
            new_b: m rows of predictors, or one.
            kind: "confidence", or with the "adjusted" method, "simultaneous".
            level: The coverage probability.
            scale: "link", or "response" for a difference of means, linearized at the estimate.
            method: As in `interval`.
            **options: `deriv`, `term` and `wrt`, as in `Fit.interval`.

        Returns:
            m rows, with the columns "estimate", "se", "lower" and "upper".
        """
        parameters = get_parameter_summary(self._refits)
        rows = contrasts.build_contrast(
            self._fitted_model, new_a, new_b, scale, parameters, **options
        )
        return build_contrast_table(self._refits, rows, kind, level, method)

    def marginal_means(
        self,
        factor: Names,
        by: Names | None = None,
        *,
        at: GridValues | None = None,
        level: float = 0.95,
        scale: str = "response",
        method: str | None = None,
    ) -> pd.DataFrame:
        """Compute intervals for the means of `Fit.marginal_means`.

        Args:
            factor: A column, or several whose levels are crossed.
            by: Columns, for each of whose levels the means are repeated.
            at: As in `Fit.marginal_means`.
            level: The coverage probability.
            scale: "response" or "link".
            method: As in `interval`.

        Returns:
            A row for each mean, with the columns "estimate", "se", "lower" and "upper".
        """
        means = build_marginal_means(self._fitted_model, factor, by, at).rows
        rows = contrasts.select_scale(means, scale)
        return build_contrast_table(self._refits, rows, "confidence", level, method)

    def pairwise(
        self,
        factor: Names,
        by: Names | None = None,
        *,
        at: GridValues | None = None,
        kind: str = "simultaneous",
        level: float = 0.95,
        scale: str = "link",
        method: str | None = None,
    ) -> pd.DataFrame:
        """Compute intervals for the differences of `Fit.pairwise`.

        Args:
            factor: A column, or several whose levels are crossed.
            by: Columns, within each of whose levels the means are compared.
            at: As in `Fit.marginal_means`.
            kind: "simultaneous", over all the rows, or "confidence".
            level: The coverage probability.
            scale: As in `contrast`.
            method: As in `interval`. All but "adjusted" need `kind="confidence"`.

        Returns:
            A row for each pair, with the columns "estimate", "se", "lower" and "upper".
        """
        means = build_marginal_means(self._fitted_model, factor, by, at)
        rows = contrasts.build_pairs(means, scale, get_parameter_summary(self._refits))
        return build_contrast_table(self._refits, rows, kind, level, method)

    def variance_components(self, level: float = 0.95, method: str | None = None) -> pd.DataFrame:
        """Compute intervals for the variance components.

        Args:
            level: The coverage probability.
            method: "percentile", the default; "basic", "normal" or "bca".

        Returns:
            A row for each component, with the columns "estimate", "se", "lower" and "upper".
        """
        targets = estimands.build_component_estimands(self._refits.replication)
        method = resolve_method(method, is_linear=False)
        return build_interval_table(self._refits, targets, method, "confidence", level)

    def sample(self, i: int) -> pd.DataFrame:
        """Build the data of one replicate.

        Args:
            i: The replicate's index.

        Returns:
            The rows for which `fit.refit(boot.sample(i))` reproduces replicate i.
        """
        return self._refits.build_sample(i)

    def counts(self, i: int) -> pd.Series:
        """Get the multiplicity of each row in one replicate.

        Args:
            i: The replicate's index.

        Returns:
            The counts, (n,).
        """
        index = self._fitted_model.frame.index.copy()
        return pd.Series(self._refits.draw_sample(i)[1], index, name="count")

    def summary(self, level: float = 0.95) -> Summary:
        """Summarize the bootstrap.

        Args:
            level: The coverage probability.

        Returns:
            Adjusted intervals for the coefficients; percentile ones for λ, edf, σ and variances.
        """
        return summarize_bootstrap(self._refits, level)

    def plot(self, *args: Any, **options: Any) -> Any:
        """Call `jaxsmooth.plot.bootstrap` on these replicates, with `args` and `options`."""
        from jaxsmooth import plot

        return plot.bootstrap(self, *args, **options)

    def __repr__(self) -> str:
        return f"<Bootstrap: {len(self):,} {self.scheme} replicates, {self.failed.sum():,} failed>"

    def _dump_state(self) -> dict:
        plan = schema.PLAN.dump(self._refits.plan)
        return {"fit": self.fit, "records": self._refits.records, "plan": plan, "seed": self.seed}

    @classmethod
    def _load_state(cls, state: dict) -> Self:
        model, plan = state["fit"]._fitted_model, ResamplingPlan(**schema.PLAN.load(state["plan"]))
        replication = model.build_replication()
        refits = BootstrapRefits(model, replication, state["records"], plan, state["seed"])
        return cls(state["fit"], refits)
