"""`js.simulate` and its result, `Study`."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any, Self

import pandas as pd

from jaxsmooth.resampling.studies.performance import compute_performance
from jaxsmooth.resampling.studies.scenarios import Grid, get_setting_names, list_scenarios
from jaxsmooth.resampling.studies.simulation import run_simulation
from jaxsmooth.serialization.storage import Saved


def simulate(
    trial: Callable[..., Any],
    replicates: int,
    seed: int = 0,
    grid: Grid | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Study:
    """Run `trial(key, **setting)` for each replicate and each setting of the grid.

    Numeric settings are traced and share one program. Other settings, and numbers that the trial
    uses as shapes or in an `if`, compile once each.

    Args:
        trial: A pure JAX function that returns a p-value, or a dict of numbers, arrays or dicts of
            them. It runs in float64.
        replicates: The number of runs for each setting.
        seed: Replicate i has the same key in every setting, which depends only on `seed` and i.
        grid: A dict from the trial's keywords to lists of values, for every combination of them; or
            a list of scenarios, each a dict of keywords; or a DataFrame with a row a scenario.
        checkpoint: A directory to save to and resume from.
        **options: `chunk_size`, `progress`, `devices` and `max_gigabytes` of `batch.run`.

    Returns:
        The outputs of every run.

    Example:
        >>> import jax
        >>> def trial(key, shift):
        ...     return jax.scipy.stats.norm.sf(shift + jax.random.normal(key))
        >>> study = simulate(trial, 100_000, grid={"shift": [0.0, 2.0]})
        >>> study.performance()["power"].round(2).tolist()
        [0.05, 0.64]
    """
    scenarios = list_scenarios(grid)
    frame = run_simulation(trial, replicates, seed, scenarios, checkpoint=checkpoint, **options)
    return Study(frame, get_setting_names(scenarios), int(replicates), int(seed))


class Study(Saved, kind="study"):
    """The result of `js.simulate`.

    Attributes:
        frame: A row for each setting and replicate, and a column for each output.
        settings: The names of the grid's columns.
        replicates: The number of runs for each setting.
        seed: The seed of the keys.
    """

    def __init__(
        self, frame: pd.DataFrame, settings: list[str], replicates: int, seed: int
    ) -> None:
        self.frame, self.settings, self.replicates, self.seed = frame, settings, replicates, seed

    def performance(
        self, truth: Any | Callable[..., Any] = None, level: float = 0.95, null: float = 0.0
    ) -> pd.DataFrame:
        """Compute the bias, empirical standard error, RMSE, coverage, power and related measures.

        The interval of output "a" is "a_lower" to "a_upper", or else a normal one from "a_se".
        With a single estimand, the prefix is optional. Power is the proportion of "a_p_value"
        below 1 − level, or else of intervals that exclude `null`. "model_se" is the mean of "a_se",
        and "summed_mse" is the sum of the mean squared errors of all entries of "a".

        Args:
            truth: A dict from an output's name to its true value, or only the value if the output
                is named "estimate" or is the only one. A value is a number, an array, or the name
                of a setting or output. `truth` may also be a function of the setting.
                Without it, the table has every p-value and the measures that need no truth.
            level: The coverage probability of the normal intervals.
            null: The value under the null hypothesis.

        Returns:
            A row for each setting and estimand, with each measure and its Monte Carlo error.
            Replicates that contain NaN, or whose "status" is a failure of `core.Status`, are
            counted in "failed" and omitted, with a warning.
        """
        return compute_performance(self.frame, self.settings, self.replicates, truth, level, null)

    def plot(self, *args: Any, **options: Any) -> Any:
        """Call `jaxsmooth.plot.study` on this study, with `args` and `options`."""
        from jaxsmooth import plot

        return plot.study(self, *args, **options)

    def __repr__(self) -> str:
        settings = len(self.frame) // self.replicates
        return f"<Study: {self.replicates:,} replicates in each of {settings} settings>"

    def _dump_state(self) -> dict:
        return {name: getattr(self, name) for name in ("frame", "settings", "replicates", "seed")}

    @classmethod
    def _load_state(cls, state: dict) -> Self:
        return cls(**state)
