"""Refits that each omit a row, a cluster or a group of rows."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from jax.tree_util import Partial

from jaxsmooth.analysis.summary import Summary
from jaxsmooth.batch.schemes import LeaveOut
from jaxsmooth.batch.sizes import check_count
from jaxsmooth.fitting.protocols import FittedModel, Replication
from jaxsmooth.resampling.plan import build_leave_out_scheme, get_cluster_codes
from jaxsmooth.resampling.replicates import Refits, refit_all

MAX_GROUPS = 2000


@dataclass(eq=False)
class JackknifeRefits(Refits):
    codes: np.ndarray  # (n,): the refit that omits each row

    @classmethod
    def run(
        cls,
        model: FittedModel,
        replication: Replication,
        cluster: Any,
        max_groups: int,
        **options: Any,
    ) -> Self:
        if cluster is None and not replication.dependent_units:
            codes = np.arange(model.frame.n)
        else:
            codes = get_cluster_codes(replication, cluster)
        unit_count = int(codes.max()) + 1
        group_count = min(unit_count, check_count("max_groups", max_groups))
        if group_count < 2:
            raise ValueError("the jackknife needs at least two groups to leave out")
        if group_count < unit_count:
            # Shuffled, so that the groups are exchangeable even if the data are sorted.
            codes = np.random.default_rng(0).permutation(unit_count)[codes] % group_count
        sampler = Partial(LeaveOut.omit_rows, build_leave_out_scheme(replication, codes))
        records = refit_all(replication, sampler, group_count, **options)
        return cls(model, replication, records, codes)

    def compute_se(self) -> pd.Series:
        return self.coef.std(ddof=0, skipna=False).rename("se") * np.sqrt(len(self) - 1)

    def compute_bias(self) -> pd.Series:
        estimate = self.replication.coef_map @ self.replication.estimate["parameters"]
        return (self.coef.mean(skipna=False) - estimate).rename("bias") * (len(self) - 1)

    def build_sample(self, i: int) -> pd.DataFrame:
        frame = self.model.frame
        return frame.with_response(frame.y)[self.codes != self.normalize_index(i)]

    def summarize(self) -> Summary:
        table = pd.concat([self.compute_bias(), self.compute_se()], axis=1)
        report = self.format_failure_report()
        notes = [f"{report}."] if report else []
        return Summary("Jackknife", {"refits": len(self)}, {"Coefficients": table}, notes)
