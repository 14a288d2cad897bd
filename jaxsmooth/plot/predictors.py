"""The types of a model's predictors, and the rows at which to evaluate a curve."""

from __future__ import annotations

import ast
from typing import Any

import numpy as np
import pandas as pd

from jaxsmooth.data.variables import Factor, Variables
from jaxsmooth.fitting.protocols import FittedModel
from jaxsmooth.formula.expressions import get_function_name

GRID_SIZE = 200


class Predictors:
    """The columns that a model reads outside its random terms."""

    def __init__(self, model: FittedModel) -> None:
        self.encoder, self.frame = model.encoder, model.frame
        formula, state = self.encoder.formula, self.encoder.state
        self.time_dtypes = state.time_dtypes
        self.variables = Variables(formula.variables, self.frame.columns, state)
        self.names: list[str] = formula.get_predictor_columns(random=False)
        factors = [label for label, levels in state.levels.items() if levels is not None]
        labels = set(formula.get_columns(factors))
        self.numeric = [
            name
            for name in self.names
            if name in self.time_dtypes
            and name not in labels
            and self.frame.columns.series[name].dtype.kind != "b"
        ]

    def get_values(self, name: str) -> np.ndarray:
        return self.variables.read_column(name)

    def get_factor(self, name: str) -> Factor:
        return Factor(*pd.factorize(self.frame.columns.series[name], sort=True))

    def is_logged(self, name: str) -> bool:
        """Whether the formula reads the column only as its logarithm."""
        expressions = [v.tree for v in self.encoder.formula.variables.values() if name in v.columns]
        return self.time_dtypes[name] is None and all(
            isinstance(tree, ast.Call)
            and get_function_name(tree) in ("log", "log2", "log10")
            and isinstance(tree.args[0], ast.Name)
            for tree in expressions
        )

    def build_grid(self, name: str) -> np.ndarray:
        """A regular grid over the column's range, and its quantiles in case it is skewed."""
        values = self.get_values(name)
        quantiles = np.quantile(
            values[:: 1 + len(values) // 10_000], np.linspace(0, 1, GRID_SIZE // 4)
        )
        spacing: Any = np.geomspace if self.is_logged(name) else np.linspace
        return np.union1d(spacing(values.min(), values.max(), GRID_SIZE), quantiles)

    def get_reference_value(self, name: str) -> Any:
        """A numeric column's median, or another's mode."""
        if name in self.numeric:
            return self.encoder.restore_dtype(name, [np.median(self.get_values(name))])[0]
        codes, levels = self.get_factor(name)
        return levels[np.bincount(codes).argmax()]

    def build_rows(self, name: str, grid: np.ndarray, fixed_values: dict[str, Any]) -> pd.DataFrame:
        """Rows in which `name` is `grid`, and other columns have fixed or reference values."""
        others = {
            n: self.get_reference_value(n)
            for n in (*self.names, *self.encoder.dispersion_columns)
            if n != name and n not in fixed_values
        }
        return pd.DataFrame(
            {name: self.encoder.restore_dtype(name, grid), **others, **fixed_values}
        )
