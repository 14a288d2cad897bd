"""A data set as the arrays that a model needs."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from jaxsmooth.core.model.spec import RandomInput, SmoothInput
from jaxsmooth.core.random_effects.autoregression import SeriesInput
from jaxsmooth.data.columns import Columns
from jaxsmooth.data.copying import compact_column, compact_index
from jaxsmooth.data.levels import match_crossed_levels


class ResponseSlot(NamedTuple):
    """Where `ModelFrame.with_response` stores a new response."""

    column: str
    replaced_columns: list[str]  # the columns that only the old response read
    levels: pd.Index | None  # the labels of 0 and 1, if it is a factor


@dataclass(frozen=True, eq=False)
class ModelFrame:
    """Float64 arrays with one entry for each row of `index`. They may be read-only views.

    A frame for prediction has an empty `y`, and `missing` marks the rows that had a missing
    value, if any did: those hold finite placeholders, and their predictions must be set to NaN.
    """

    columns: Columns = field(repr=False)
    fixed: np.ndarray
    smooths: tuple[SmoothInput, ...]
    randoms: tuple[RandomInput, ...]
    offset: np.ndarray | None
    y: np.ndarray = field(default_factory=lambda: np.empty(0))
    weights: np.ndarray | None = None
    missing: np.ndarray | None = None
    series: SeriesInput | None = None
    response_slot: ResponseSlot | None = field(default=None, repr=False)

    @property
    def n(self) -> int:
        return len(self.columns.index)

    @property
    def index(self) -> pd.Index:
        """A copy of the row labels, for a result that the user may modify."""
        return self.columns.index.copy(deep=True)

    @property
    def frame(self) -> pd.DataFrame:
        """A copy of the used columns of the used rows in their input dtypes, the weights included.

        It retains no category, index level or buffer contents of any other row.
        """
        index = compact_index(self.columns.index)
        series = {
            name: compact_column(values, index) for name, values in self.columns.series.items()
        }
        return pd.DataFrame(series, index=index, copy=False)

    def with_response(self, y: ArrayLike) -> pd.DataFrame:
        """`frame` with the response `y`, which `Encoder.encode_for_refit` reads back exactly.

        A derived response such as `log(y)` is stored in a separate column, `resampled log(y)`.
        """
        if self.response_slot is None:
            raise ValueError("A ModelFrame for prediction has no response to replace")
        column, replaced_columns, levels = self.response_slot
        values = np.array(y, np.float64)
        frame = self.frame.drop(columns=replaced_columns)
        frame[column] = (
            values
            if levels is None
            else pd.Categorical.from_codes(values.astype(int), levels.copy(deep=True))
        )
        return frame

    def recode_groups(
        self, current: Sequence[pd.Index], target: Sequence[pd.Index]
    ) -> "ModelFrame":
        """Map each random term's codes from its `current` levels to its `target` levels."""
        randoms = tuple(
            data
            if new.equals(old)
            else data._replace(codes=match_crossed_levels(new, old)[data.codes])
            for data, old, new in zip(self.randoms, current, target, strict=True)
        )
        return replace(self, randoms=randoms)

    def expand_missing_rows(self, columns: Columns, missing: np.ndarray) -> "ModelFrame":
        """Expand to all rows of `columns`. Each `missing` row repeats a nearby complete row."""
        rows = np.maximum(np.cumsum(~missing) - 1, 0)

        def take_rows(values: np.ndarray | None) -> np.ndarray | None:
            return None if values is None else values[rows]

        return replace(
            self,
            columns=columns,
            fixed=self.fixed[rows],
            smooths=tuple(
                SmoothInput(
                    tuple(x[rows] for x in smooth.x),
                    take_rows(smooth.by),
                    take_rows(smooth.by_codes),
                )
                for smooth in self.smooths
            ),
            randoms=tuple(
                RandomInput(random.codes[rows], random.values[rows]) for random in self.randoms
            ),
            offset=take_rows(self.offset),
            missing=missing,
        )
