"""The input (`Job`) and output (`Timing`) of a measurement, and the timers."""

import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

CHECKED_ROWS = 200
CHECKED_REPLICATES = 5


@dataclass(frozen=True)
class ScriptModel:
    """One fit of a script, to the first `row_count` rows of the job's data."""

    formula: str
    row_count: int
    family: str = "gaussian"


@dataclass(frozen=True)
class Job:
    formula: str
    data: pd.DataFrame
    family: str = "gaussian"
    method: str = "reml"
    scheme: str | None = None
    replicates: int = 1
    samples: tuple[pd.DataFrame, ...] = ()  # a peer's inputs: `data`, or our first resamples
    models: tuple[ScriptModel, ...] = ()  # a script fits these instead of `formula`

    @property
    def check_data(self) -> pd.DataFrame:
        """The rows at which outputs are compared."""
        return self.data.head(CHECKED_ROWS)

    @property
    def predictors(self) -> list[str]:
        return [name for name in self.data if name.startswith("x")]

    @property
    def k(self) -> int:
        """The basis dimension of every smooth in the formula."""
        return int(re.findall(r"k=(\d+)", self.formula)[0])

    @property
    def knots(self) -> np.ndarray:
        """mgcv's `cr` knots for the column `x`."""
        return np.quantile(self.data["x"].unique(), np.linspace(0, 1, self.k))


@dataclass(frozen=True)
class Timing:
    seconds: float  # per fit, or for the whole job in rows N, O and P
    outputs: Any = None  # (samples, checked rows)
    compile_seconds: float | None = None
    samples: tuple[pd.DataFrame, ...] = ()


def time_call(call: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = call()
    return time.perf_counter() - start, result


def measure_min_time(call: Callable[[], Any], min_total_seconds: float = 2.0) -> float:
    """The minimum time of two or more calls, repeated for at least `min_total_seconds`."""
    times = [time_call(call)[0], time_call(call)[0]]
    total_seconds = sum(times)
    while total_seconds < min_total_seconds:
        times.append(time_call(call)[0])
        total_seconds += times[-1]
    return min(times)
