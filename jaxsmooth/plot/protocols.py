"""What the plots require of the public result classes, which are in a higher layer."""

from collections.abc import Sequence
from typing import Any, Protocol

import pandas as pd

from jaxsmooth.fitting.estimate import Estimate
from jaxsmooth.fitting.protocols import FittedModel
from jaxsmooth.resampling.bootstrap import BootstrapRefits
from jaxsmooth.resampling.many_fits.collection import FitCollection


class Result(Protocol):
    """A fit, or its bootstrap."""

    _has_group_intervals: bool  # False if `interval` describes only the population

    @property
    def _fitted_model(self) -> FittedModel: ...

    def interval(self, *args: Any, **options: Any) -> pd.DataFrame: ...


class FormulaResult(Result, Protocol):
    """A fit with smooths or random effects."""

    _estimate: Estimate

    @property
    def lam(self) -> pd.Series: ...

    def blup(self, term: str | None = None, se: bool = False) -> pd.DataFrame | pd.Series: ...

    def criterion(self, log_lam_grid: Any = None, term: str | None = None) -> pd.Series: ...

    def concurvity(self) -> pd.DataFrame: ...


class ContrastResult(Result, Protocol):
    """A fit or a bootstrap that compares its predictions."""

    def marginal_means(self, *args: Any, **options: Any) -> pd.DataFrame: ...

    def contrast(self, *args: Any, **options: Any) -> pd.DataFrame: ...


class ShrinkageResult(Result, Protocol):
    """A fit whose coefficients are a function of one parameter, k."""

    k: float

    def trace(self, ks: Sequence[float] | None, standardized: bool) -> pd.DataFrame: ...


class BootstrapResult(Result, Protocol):
    """The replicates of a fit."""

    _refits: BootstrapRefits


class StudyResult(Protocol):
    """A simulation study."""

    settings: list[str]

    def performance(self, truth: Any, level: float, null: float) -> pd.DataFrame: ...


class ManyFitsResult(Protocol):
    """The fits of one formula to many responses or groups."""

    _collection: FitCollection

    @property
    def coef(self) -> pd.DataFrame: ...

    @property
    def se(self) -> pd.DataFrame: ...

    @property
    def p_value(self) -> pd.DataFrame: ...
