"""The time series of a model with AR(1) errors: their unit of time, and the range of ρ."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from jaxsmooth.core.random_effects.autoregression import SeriesInput, SeriesSpec
from jaxsmooth.data.encoder import Encoder
from jaxsmooth.data.model_frame import ModelFrame

MAX_STEP_DIVISOR = 3  # the step may be this fraction of the smallest gap, as for gaps of 2 and 3
LATTICE_TOLERANCE = 1e-4  # in steps
MIN_CORRELATION = 1e-4  # of times that are not on a lattice, where ρ cannot be negative
MAX_RELATIVE_RANGE = 1e4  # of the lag at which the correlation is 1/e, to the longest series
NEGATIVE_BOUND, NEGATIVE_GRID_END = -7.0, -1.2  # in atanh ρ


@dataclass(frozen=True, eq=False)
class TimeSeries:
    rows: SeriesInput
    spec: SeriesSpec
    is_datetime: bool

    @classmethod
    def from_data(cls, encoder: Encoder, frame: ModelFrame) -> "TimeSeries | None":
        """The series of `frame`, or None if the errors are independent."""
        if (term := encoder.formula.correlation) is None or frame.series is None:
            return None
        order = np.lexsort(frame.series)
        time, codes = (values[order] for values in frame.series)
        is_linked, differences = np.diff(codes) == 0, np.diff(time)
        if (is_duplicate := is_linked & (differences == 0)).any():
            first, second = frame.index[order[np.argmax(is_duplicate) + np.arange(2)]].tolist()
            raise ValueError(
                f"{term.label}: rows {first!r} and {second!r} are in one series and have the same "
                f"{term.time!r}, so their errors would be equal. Average them, or put every column "
                "that identifies a series after the |."
            )
        if len(gaps := differences[is_linked]) == 0:
            raise ValueError(f"{term.label}: every series has one row, so ρ cannot be estimated")
        step, is_lattice = _find_step(gaps, np.abs(time).max())
        span = np.bincount(codes[1:][is_linked], gaps).max() / step
        bounds = (
            NEGATIVE_BOUND if is_lattice else MIN_CORRELATION,
            np.log(2 * MAX_RELATIVE_RANGE * span) / 2,
        )
        grid_range = NEGATIVE_GRID_END if is_lattice else 0.05, np.log(6 * span) / 2
        is_datetime = encoder.state.time_dtypes.get(term.time) is not None
        lag = np.float64(1 if is_datetime else 1 / step)
        spec = SeriesSpec(np.float64(step), lag, np.array(bounds), np.array(grid_range))
        series = cls(frame.series, spec, is_datetime)
        if np.bincount(codes).max() == 2 and np.ptp(gaps) <= LATTICE_TOLERANCE * step:
            series._check_pairs(encoder, frame)
        return series

    def describe_step(self) -> str:
        step = float(self.spec.step)
        return str(pd.Timedelta(seconds=step)) if self.is_datetime else f"{step:.6g}"

    def _check_pairs(self, encoder: Encoder, frame: ModelFrame) -> None:
        for term, (codes, _) in zip(encoder.formula.randoms, frame.randoms, strict=True):
            if not splits_series(frame, codes) and _is_nested(codes, self.rows.codes):
                raise ValueError(
                    f"({term.label}) and ρ both describe the correlation of a series' two rows, so "
                    "they cannot be told apart. Remove the term, or correlation=."
                )


def splits_series(frame: ModelFrame, group_codes: np.ndarray) -> bool:
    """Whether the rows of some series belong to several groups."""
    return frame.series is not None and not _is_nested(frame.series.codes, group_codes)


def _find_step(gaps: np.ndarray, max_time: float) -> tuple[float, bool]:
    """A step that divides all `gaps` and True, or else the smallest gap and False."""
    for divisor in range(1, MAX_STEP_DIVISOR + 1):
        multiples = np.round(gaps * divisor / gaps.min())
        step = gaps.sum() / multiples.sum()
        if np.abs(gaps - multiples * step).max() <= LATTICE_TOLERANCE * step + 1e-15 * max_time:
            return step, True
    return gaps.min(), False


def _is_nested(inner: np.ndarray, outer: np.ndarray) -> bool:
    outer_by_inner = np.empty(inner.max() + 1, outer.dtype)
    outer_by_inner[inner] = outer
    return bool((outer_by_inner[inner] == outer).all())
