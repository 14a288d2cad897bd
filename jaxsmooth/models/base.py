"""The attributes and methods that `Fit` and `RidgeFit` share."""

from __future__ import annotations

import os
from functools import cached_property
from typing import Any

import pandas as pd

from jaxsmooth.fitting.protocols import FittedModel
from jaxsmooth.models.bootstrap import Bootstrap
from jaxsmooth.models.cross_validation import CrossValidation
from jaxsmooth.models.immutable import Immutable, cached_result
from jaxsmooth.models.jackknife import Jackknife
from jaxsmooth.resampling.bootstrap import BootstrapRefits
from jaxsmooth.resampling.jackknife import MAX_GROUPS, JackknifeRefits
from jaxsmooth.resampling.studies.cross_validation import FoldRefits


class BaseFit(Immutable):
    """The public interface of a `FittedModel` with n rows and p coefficients."""

    _has_group_intervals = True

    def __init__(self, model: FittedModel) -> None:
        self._fitted_model = model
        self.formula: str = model.encoder.formula.text
        self.edf, self.sigma, self.status = model.edf, model.sigma, model.status

    @cached_result
    def coef(self) -> pd.Series:
        """The parametric coefficients, then any splines', (p,). Random effects are in `blup`."""
        return self._fitted_model.coef

    @cached_result
    def se(self) -> pd.Series:
        """The standard errors of `coef` at the fitted λ or k, (p,). Ridge's exclude its bias."""
        return self._fitted_model.se

    @cached_result
    def fitted(self) -> pd.Series:
        """The fitted means, including any offset, (n,)."""
        return self._fitted_model.fitted

    @cached_result
    def residuals(self) -> pd.Series:
        """The response minus `fitted`, (n,)."""
        return self._fitted_model.residuals

    @cached_property
    def mse(self) -> float:
        """The weighted mean squared residual: a training error, which favors a small penalty."""
        return self._fitted_model.compute_mse()

    @cached_property
    def loo_mse(self) -> float:
        """The mean squared leave-one-out error at the fitted λ or k; exact for Gaussian errors."""
        return self._fitted_model.compute_loo_mse()

    def bootstrap(
        self,
        replicates: int = 2000,
        scheme: str | None = None,
        seed: int = 0,
        *,
        cluster: Any = None,
        strata: Any = None,
        block_length: int | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        **options: Any,
    ) -> Bootstrap:
        """Refit on resampled data, estimating λ, k and the scale again each time.

        Args:
            replicates: The number of refits, B.
            scheme: "pairs", "residual", "wild", "wild-mammen", "parametric", "bayesian", "cluster",
                "wild-cluster", "stratified" or "block". The default depends on the model.
            seed: Replicate i depends only on `seed` and i.
            cluster: A column that the formula uses, or a pandas, NumPy, polars or pyarrow vector
                of shape (n,). The default is the grouping factor.
            strata: The strata of the "stratified" scheme, in the same forms as `cluster`.
            block_length: The number of consecutive rows in a block of the "block" scheme.
            checkpoint: A directory to save to and resume from.
            **options: `chunk_size`, `progress`, `devices` and `max_gigabytes` of `batch.run`.

        Returns:
            The B replicates.
        """
        scheme_options = {"cluster": cluster, "strata": strata, "block_length": block_length}
        model, options = self._fitted_model, options | {"checkpoint": checkpoint}
        refits = BootstrapRefits.run(model, replicates, scheme, seed, scheme_options, **options)
        return Bootstrap(self, refits)

    def jackknife(
        self, cluster: Any = None, *, max_groups: int = MAX_GROUPS, **options: Any
    ) -> Jackknife:
        """Refit without each row or cluster in turn.

        Args:
            cluster: As in `bootstrap`. The default is the grouping factor, or else single rows.
            max_groups: More rows or clusters than this are randomly assigned to this many groups.
            **options: Options of `batch.run`.

        Returns:
            A refit for each omitted group.
        """
        model, replication = self._fitted_model, self._fitted_model.build_replication()
        refits = JackknifeRefits.run(model, replication, cluster, max_groups, **options)
        refits.warn_of_failures("Their rows hold NaN, and so do .se and .bias; see .status.")
        return Jackknife(self, refits)

    def cross_validate(
        self, folds: int | None = 10, groups: Any = None, seed: int = 0, **options: Any
    ) -> CrossValidation:
        """Predict each fold of the rows from a refit without it, estimating λ or k again each time.

        Args:
            folds: The number of folds, K. None, or a number no less than that of the rows or
                groups, omits one at a time.
            groups: Labels whose rows stay in one fold, in the forms of `cluster` in `bootstrap`. A
                level of a grouping factor that is omitted whole gets the population's prediction.
            seed: The seed of the assignment to folds.
            **options: Options of `batch.run`.

        Returns:
            The K refits, with their held-out `predictions` (n,), `mse` and `mean_deviance`.

        Example:
            >>> import jaxsmooth as js
            >>> fit = js.fit("accel ~ s(times, k=20)", js.datasets.load("mcycle"))
            >>> fit.cross_validate().mse > fit.mse
            True
        """
        refits = FoldRefits.run(self._fitted_model, folds, groups, seed, **options)
        return CrossValidation(self, refits)
