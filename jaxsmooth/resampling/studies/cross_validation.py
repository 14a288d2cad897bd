"""Refits that each omit a fold of the rows, and their predictions of that fold."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
from jax.tree_util import Partial

from jaxsmooth.analysis.summary import Summary
from jaxsmooth.batch import sizes
from jaxsmooth.batch.random import make_key_data
from jaxsmooth.batch.schemes import LeaveOut
from jaxsmooth.core.numerics.status import Status
from jaxsmooth.fitting.protocols import FittedModel
from jaxsmooth.resampling.plan import build_leave_out_scheme, encode_labels
from jaxsmooth.resampling.replicates import Refits, refit_all


@dataclass(eq=False)
class FoldRefits(Refits):
    codes: np.ndarray  # (n,): the fold of each row

    @classmethod
    def run(
        cls, model: FittedModel, folds: int | None, groups: Any, seed: int, **options: Any
    ) -> Self:
        replication = model.build_replication()
        if groups is None:
            units = np.arange(model.frame.n)
        else:
            units = encode_labels(replication, "groups", groups)
        codes = assign_folds(units, folds, seed)
        sampler = Partial(LeaveOut.omit_rows, build_leave_out_scheme(replication, codes))
        count, floats = (
            int(codes.max()) + 1,
            max(replication.floats_per_replicate, replication.floats_per_subset),
        )
        subsets = replace(replication, refit=replication.refit_subset, floats_per_replicate=floats)
        # Two chunks keep two cores busy, and compute at most one fold twice.
        records = refit_all(subsets, sampler, count, max_chunk_size=-(-count // 2), **options)
        refits = cls(model, replication, records, codes)
        advice = "Their predictions are NaN and the scores omit those rows; see .status."
        if (records["status"] == Status.RANK_DEFICIENT).any():
            advice += " A fixed factor needs each of its levels in at least two folds."
        refits.warn_of_failures(advice, stacklevel=4)
        return refits

    @cached_property
    def _held_out(self) -> tuple[np.ndarray, np.ndarray]:
        """Each row's linear predictor and mean, (n,), under the refit that omits it."""
        frame, parameters = self.model.frame.frame, self.records["parameters"]
        eta, mean = np.empty((2, len(frame)))
        for block in sizes.iterate_blocks(len(frame), parameters.shape[1]):
            linear_map, codes = self.model.build_linear_map(frame.iloc[block]), self.codes[block]
            eta[block] = np.einsum("ij,ij->i", linear_map.matrix, parameters[codes])
            if linear_map.effects is not None:
                entries = linear_map.effects.tocoo()
                products = entries.data * self.records["effects"][codes[entries.row], entries.col]
                eta[block] += np.bincount(entries.row, products, len(codes))
            eta[block] += linear_map.offset
            mean[block] = linear_map.inverse_link(eta[block])
        return eta, mean

    @property
    def predictions(self) -> np.ndarray:
        return self._held_out[1]

    @cached_property
    def scores(self) -> pd.DataFrame:
        """Each fold's number of rows, total weight, weighted MSE and mean deviance."""
        frame, (eta, mean) = self.model.frame, self._held_out
        weights = np.ones(frame.n) if frame.weights is None else frame.weights
        rows, total_weights = np.bincount(self.codes), np.bincount(self.codes, weights)
        # A mean outside the family's range gives the response a likelihood of 0.
        deviances = np.nan_to_num(self.model.compute_deviances(eta), nan=np.inf, posinf=np.inf)
        columns = {
            "rows": rows,
            "weight": total_weights,
            "mse": np.bincount(self.codes, weights * (frame.y - mean) ** 2) / total_weights,
            "mean_deviance": np.where(
                self.failed, np.nan, np.bincount(self.codes, deviances) / rows
            ),
        }
        return pd.DataFrame(columns).rename_axis("fold")

    @cached_property
    def pooled_scores(self) -> pd.DataFrame:
        """Each score over the successful folds' rows, and its standard error among those folds."""
        scores, table = self.scores[~self.failed], {}
        for name, size in [("mse", "weight"), ("mean_deviance", "rows")]:
            fractions = scores[size] / scores[size].sum()
            mean = (fractions * scores[name]).sum(min_count=1)
            variance = (fractions * (scores[name] - mean) ** 2).sum(skipna=False)
            table[name] = mean, np.sqrt(variance / (len(scores) - 1)) if len(scores) > 1 else np.nan
        return pd.DataFrame.from_dict(table, "index", columns=["estimate", "se"])

    def summarize(self) -> Summary:
        facts = {"formula": self.model.encoder.formula.text, "folds": len(self)}
        folds = self.scores.assign(edf=self.records["edf"], status=self.status_labels)
        report = self.format_failure_report()
        notes = [f"{report}, and the scores omit their rows."] if report else []
        tables = {"Held-out error": self.pooled_scores.copy(), "Folds": folds}
        return Summary("Cross-validation", facts, tables, notes)


def assign_folds(units: np.ndarray, folds: int | None, seed: int) -> np.ndarray:
    """Each row's fold. The codes `units` (n,) are assigned at random, in nearly equal numbers."""
    generator, unit_count = np.random.default_rng(make_key_data(seed)), int(units.max()) + 1
    if folds is not None and sizes.check_count("folds", folds) < 2:
        raise ValueError("folds must be at least 2, or None to omit one row or group at a time")
    if unit_count < 2:
        raise ValueError("cross-validation needs at least two rows or groups, and there is one")
    if folds is None or folds >= unit_count:
        return units
    return generator.permutation(unit_count)[units] % folds
