"""The tables, predictions and summary of many fits, whichever way they divide the data."""

import warnings
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from jaxsmooth.analysis.summary import Summary
from jaxsmooth.batch import sizes
from jaxsmooth.core.numerics.status import Status
from jaxsmooth.data.columns import Data, read_columns
from jaxsmooth.fitting.data_checks import warn_if_scale_is_zero
from jaxsmooth.fitting.model_builder import ModelBuilder
from jaxsmooth.resampling.many_fits.solving import DesignFits
from jaxsmooth.serialization.schema import State

SUMMARY_LEVEL = 0.05


@dataclass(frozen=True, eq=False)
class FitCollection(ABC):
    """The fits named by `labels`. One that is in none of `designs` had invalid input."""

    formula: str
    labels: pd.Index
    designs: list[DesignFits]

    @classmethod
    @abstractmethod
    def run(
        cls, formula: str, data: Data, division: Any, fit_options: dict, run_options: dict
    ) -> Self:
        """Fit the responses or the groups that `division` specifies."""

    @abstractmethod
    def build_builder(self, index: int) -> ModelBuilder:
        """The model and data of one fit. Raises ValueError if its input is invalid."""

    @abstractmethod
    def predict_by_group(self, new: Data, scale: str, random: bool) -> np.ndarray:
        """Each row's prediction by the fit of its group, (m,)."""

    @abstractmethod
    def to_state(self) -> State: ...

    @classmethod
    @abstractmethod
    def from_state(cls, state: State) -> Self: ...

    @cached_property
    def status_codes(self) -> np.ndarray:
        return self._collect_values("status", Status.INVALID_INPUT)

    @property
    def status(self) -> pd.Series:
        names = np.array([status.label for status in Status], object)
        return pd.Series(names[self.status_codes], self.labels, name="status")

    @property
    def failed(self) -> np.ndarray:
        return self.status_codes >= Status.NOT_CONVERGED

    def build_series(self, record: str) -> pd.Series:
        return pd.Series(self._collect_values(record, np.nan), self.labels, name=record)

    def _collect_values(self, record: str, fill: Any) -> np.ndarray:
        values = np.full(len(self.labels), fill)
        for design in self.designs:
            values[design.indices] = design.records[record]
        return values

    def build_table(self, record: str) -> pd.DataFrame:
        """A row for each fit, with NaN in the columns that its design lacks."""
        names = [design.get_column_names(record) for design in self.designs]
        if len(self.designs[0].indices) == len(self.labels):
            return pd.DataFrame(self.designs[0].records[record], self.labels, names[0], copy=False)
        distinct = dict.fromkeys(name for each in sorted(names, key=len)[::-1] for name in each)
        positions = {name: position for position, name in enumerate(distinct)}
        values = np.full((len(self.labels), len(positions)), np.nan)
        for design, design_names in zip(self.designs, names, strict=True):
            columns = np.array([positions[name] for name in design_names], int)
            values[design.indices[:, None], columns] = design.records[record]
        return pd.DataFrame(values, self.labels, list(positions), copy=False)

    def predict(self, new: Data, scale: str, random: bool) -> pd.DataFrame:
        index = read_columns(new, []).index
        sizes.check_result_size(
            f"{len(self.labels):,} predictions of {len(index):,} rows",
            8 * len(self.labels) * len(index),
            sizes.MAX_GIGABYTES,
            "Predict fewer rows at a time.",
        )
        values = np.full((len(self.labels), len(index)), np.nan)
        for design in self.designs:
            values[design.indices] = self._predict_design(design, new, scale, random)
        return pd.DataFrame(values, self.labels.copy(deep=True), index, copy=False)

    def _predict_design(
        self, design: DesignFits, new: Data, scale: str, random: bool
    ) -> np.ndarray:
        try:
            return design.predict(new, scale, random)
        except ValueError as error:
            error.add_note(f"While predicting from the fit {self.get_label(design.indices[0])!r}")
            raise

    def get_label(self, index: int) -> Any:
        return self.labels[index : index + 1].tolist()[0]

    def warn_of_problems(self) -> None:
        if report := self.format_failure_report():
            warnings.warn(report, RuntimeWarning, stacklevel=3)
        for index in np.flatnonzero(self.build_series("sigma") == 0).tolist():
            warn_if_scale_is_zero(0, self.build_builder(index).table.y)

    def format_failure_report(self) -> str | None:
        if not self.failed.any():
            return None
        counts = self.status[self.failed].value_counts()
        causes = ", ".join(f"{count:,} {label}" for label, count in counts.items())
        return (
            f"{counts.sum():,} of {len(self.labels):,} fits failed ({causes}), and their rows hold "
            f"NaN. Index the result, as in [{self.get_label(int(self.failed.argmax()))!r}], for "
            "the cause."
        )

    def summarize(self) -> Summary:
        from scipy.stats import false_discovery_control

        estimate = self.designs[0].estimate
        facts: dict[str, object] = {"formula": self.formula, "family": estimate.family.name}
        facts |= {"method": estimate.settings.method, "fits": len(self.labels)}
        parametric = {n for d in self.designs for n in d.estimate.builder.encoder.fixed_names}
        coef = self.build_table("coef").loc[:, lambda table: table.columns.isin(parametric)]
        estimates = pd.concat(
            [coef, self.build_series("edf"), self.build_table("components")], axis=1
        )
        quantiles = estimates.quantile([0, 0.25, 0.5, 0.75, 1]).T
        tests = {}
        for term, p_values in self.build_table("p_value").items():
            valid = p_values.dropna().to_numpy()
            counts = [(p < SUMMARY_LEVEL).sum() for p in (valid, false_discovery_control(valid))]
            tests[term] = [len(valid), *counts]
        columns = ["fits", f"p < {SUMMARY_LEVEL}", f"FDR < {SUMMARY_LEVEL}"]
        tables = {
            "Estimates": quantiles.set_axis(["min", "25%", "median", "75%", "max"], axis=1),
            "Term tests": pd.DataFrame.from_dict(tests, "index", columns=columns),
        }
        notes = ["FDR counts Benjamini and Hochberg's discoveries, for each term separately."]
        notes = notes * bool(tests) + list(filter(None, [self.format_failure_report()]))
        return Summary("Many fits", facts | self.status.value_counts().to_dict(), tables, notes)
