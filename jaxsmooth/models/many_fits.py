"""`fit_many` and its result, `ManyFits`."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np
import pandas as pd

from jaxsmooth.analysis.summary import Summary
from jaxsmooth.data.columns import Data
from jaxsmooth.data.label_matching import format_truncated_list
from jaxsmooth.models.fit import Fit
from jaxsmooth.models.immutable import Immutable, cached_result
from jaxsmooth.resampling.many_fits.by_group import GroupFits
from jaxsmooth.resampling.many_fits.by_response import ResponseFits
from jaxsmooth.resampling.many_fits.collection import FitCollection
from jaxsmooth.serialization.storage import Saved

_RUN_OPTIONS = ("chunk_size", "progress", "devices", "max_gigabytes")
_COLLECTIONS: dict[str, type[FitCollection]] = {"responses": ResponseFits, "by": GroupFits}


def fit_many(
    formula: str,
    data: Data,
    *,
    responses: Any = None,
    by: str | Sequence[str] | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    **options: Any,
) -> ManyFits:
    """Fit one formula to each response column, or to each group of rows, in batches.

    Each fit selects its λ and variances. One that fails holds NaN, and leaves the others intact.

    Args:
        formula: As in `js.fit`. With `responses` it has no left-hand side, as in `"~ s(x)"`.
        data: As in `js.fit`, with n rows.
        responses: A DataFrame or a matrix (n, R), a dict of R vectors, or R names of columns of
            `data`. A fit omits the rows where its response is missing. All share one set of knots.
        by: The name of a column of labels, or a list of names. Each group selects its knots.
        checkpoint: A directory to save to and resume from.
        **options: The keywords of `js.fit`, such as `family` and `weights`; and `chunk_size`,
            `progress`, `devices` and `max_gigabytes` of `batch.run`.

    Returns:
        The fits.

    Example:
        >>> from jaxsmooth import datasets
        >>> fits = fit_many("Reaction ~ Days", datasets.load("sleepstudy"), by="Subject")
        >>> print(fits.coef["Days"].mean().round(3))
        10.467
    """
    divisions = {"responses": responses, "by": by}
    keywords = [keyword for keyword, value in divisions.items() if value is not None]
    if len(keywords) != 1:
        raise ValueError(
            "Pass either responses= or by=. For both, stack the responses with data.melt, and add "
            "its column of names to by="
        )
    run_options = {name: options.pop(name) for name in _RUN_OPTIONS if name in options}
    run_options["checkpoint"], (keyword,) = checkpoint, keywords
    collection = _COLLECTIONS[keyword].run(formula, data, divisions[keyword], options, run_options)
    collection.warn_of_problems()
    return ManyFits(keyword, collection)


class ManyFits(Immutable, Saved, kind="many-fits"):
    """The R fits of `js.fit_many`. Tables have a row for each, with NaN for one that failed.

    Indexing by a label gives that `Fit`, and iteration gives the labels.

    Attributes:
        formula: The formula's text.
    """

    def __init__(self, keyword: str, collection: FitCollection) -> None:
        self._keyword, self._collection, self.formula = keyword, collection, collection.formula

    @cached_result
    def labels(self) -> pd.Index:
        """The responses' names or the groups' labels, (R,)."""
        return self._collection.labels.copy(deep=True)

    @cached_result
    def coef(self) -> pd.DataFrame:
        """The parametric coefficients, then any splines', (R, p)."""
        return self._collection.build_table("coef")

    @cached_result
    def se(self) -> pd.DataFrame:
        """The standard errors of `coef`, (R, p)."""
        return self._collection.build_table("se")

    @cached_result
    def p_value(self) -> pd.DataFrame:
        """A test that each parametric term or smooth is zero, as in `spec.solve`, (R, T)."""
        return self._collection.build_table("p_value")

    @cached_result
    def lam(self) -> pd.DataFrame:
        """The smoothing parameters, as in `Fit.lam`, (R, J)."""
        return self._collection.build_table("lam")

    @cached_result
    def components(self) -> pd.DataFrame:
        """The variance components, as standard deviations and correlations, (R, c)."""
        return self._collection.build_table("components")

    @cached_result
    def edf(self) -> pd.Series:
        """The effective degrees of freedom, (R,)."""
        return self._collection.build_series("edf")

    @cached_result
    def sigma(self) -> pd.Series:
        """The error standard deviation or robust scale, (R,)."""
        return self._collection.build_series("sigma")

    @cached_result
    def loglik(self) -> pd.Series:
        """The log-likelihood, as in `Fit.loglik`, (R,)."""
        return self._collection.build_series("loglik")

    @cached_result
    def status(self) -> pd.Series:
        """Labels such as "converged" or "invalid-input", (R,)."""
        return self._collection.status

    @cached_result
    def failed(self) -> pd.Series:
        """Whether each fit failed, (R,). A variance of zero is not a failure."""
        return pd.Series(self._collection.failed, self._collection.labels, name="failed")

    def predict(self, new: Data, *, scale: str = "response", random: bool = True) -> pd.DataFrame:
        """Predict every row from every fit.

        Args:
            new: m rows of predictors.
            scale: "response", or "link" for the linear predictor.
            random: Whether to include the random effects.

        Returns:
            The predictions, (R, m).
        """
        return self._collection.predict(new, scale, random)

    def predict_by_group(
        self, new: Data, *, scale: str = "response", random: bool = True
    ) -> np.ndarray:
        """Predict each row from the fit of its group, after `fit_many(..., by=)`.

        Args:
            new: m rows of predictors, with the columns of `by`.
            scale: "response", or "link" for the linear predictor.
            random: Whether to include the random effects.

        Returns:
            The predictions, (m,); NaN where the group is unseen or its fit failed.
        """
        return self._collection.predict_by_group(new, scale, random)

    def summary(self) -> Summary:
        """Summarize the fits.

        Returns:
            The counts of statuses, the quartiles of the estimates, and each term's discoveries.
        """
        return self._collection.summarize()

    def plot(self, *args: Any, **options: Any) -> Any:
        """Call `jaxsmooth.plot.many_fits` on these fits, with `args` and `options`."""
        from jaxsmooth import plot

        return plot.many_fits(self, *args, **options)

    def __getitem__(self, label: Any) -> Fit:
        labels = self._collection.labels
        if label not in labels or not isinstance(index := labels.get_loc(label), int | np.integer):
            listing = format_truncated_list(labels.tolist(), 10)
            raise KeyError(f"There is no fit {label!r}; the labels are {listing}")
        settings = self._collection.designs[0].estimate.settings
        return Fit._from_builder(self._collection.build_builder(int(index)), settings)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._collection.labels)

    def __len__(self) -> int:
        return len(self._collection.labels)

    def __repr__(self) -> str:
        counts = f"{len(self):,} fits, {self._collection.failed.sum():,} failed"
        return f"<ManyFits: {self.formula}; {counts}>"

    def _dump_state(self) -> dict:
        return {"keyword": self._keyword, "collection": self._collection.to_state()}

    @classmethod
    def _load_state(cls, state: dict) -> Self:
        keyword = state["keyword"]
        return cls(keyword, _COLLECTIONS[keyword].from_state(state["collection"]))
