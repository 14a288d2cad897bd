"""`Jackknife`: the result of `fit.jackknife()`."""

from __future__ import annotations

from typing import Self

import pandas as pd

from jaxsmooth.analysis.summary import Summary
from jaxsmooth.models.replicates import Replicates
from jaxsmooth.resampling.jackknife import JackknifeRefits
from jaxsmooth.serialization.storage import Saved


class Jackknife(Replicates[JackknifeRefits], Saved, kind="jackknife"):
    """The G refits of `fit.jackknife()`. Refit g omits the rows where `groups` is g."""

    @property
    def groups(self) -> pd.Series:
        """The index of the refit that omits each row, (n,)."""
        index = self._fitted_model.frame.index.copy()
        return pd.Series(self._refits.codes, index, name="replicate", copy=True)

    @property
    def se(self) -> pd.Series:
        """√((G − 1)/G · Σ(θ₍g₎ − their mean)²) for each coefficient, (p,); NaN after a failure."""
        return self._refits.compute_se()

    @property
    def bias(self) -> pd.Series:
        """(G − 1)·(the mean of θ₍g₎ − the estimate) for each coefficient, (p,)."""
        return self._refits.compute_bias()

    def sample(self, i: int) -> pd.DataFrame:
        """Build the data of one refit.

        Args:
            i: The refit's index.

        Returns:
            The rows where `groups` is not i.
        """
        return self._refits.build_sample(i)

    def summary(self) -> Summary:
        """Summarize the jackknife.

        Returns:
            A printable summary of `bias`, `se` and any failures.
        """
        return self._refits.summarize()

    def __repr__(self) -> str:
        return f"<Jackknife: {len(self):,} refits, {self.failed.sum():,} failed>"

    def _dump_state(self) -> dict:
        return {"fit": self.fit, "records": self._refits.records, "codes": self._refits.codes}

    @classmethod
    def _load_state(cls, state: dict) -> Self:
        model = state["fit"]._fitted_model
        refits = JackknifeRefits(model, model.build_replication(), state["records"], state["codes"])
        return cls(state["fit"], refits)
