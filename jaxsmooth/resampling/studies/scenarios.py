"""The settings of a simulation study, as a list of scenarios."""

import itertools
from collections.abc import Hashable, Iterable, Mapping
from numbers import Integral, Real
from typing import Any, TypeAlias

import jax
import numpy as np
import pandas as pd

Scenario: TypeAlias = dict[str, Any]  # the trial's keyword arguments
Grid: TypeAlias = Mapping[str, Iterable[Any]] | Iterable[Mapping[str, Any]] | pd.DataFrame


def list_scenarios(grid: Grid | None) -> list[Scenario]:
    """Each combination of a mapping's values, or each item of a list, or each row of a frame."""
    if grid is None:
        return [{}]
    if isinstance(grid, Mapping):
        choices = [_convert_to_list(name, values) for name, values in grid.items()]
        return [dict(zip(grid, values, strict=True)) for values in itertools.product(*choices)]
    records: Any = grid.to_dict("records") if isinstance(grid, pd.DataFrame) else grid
    scenarios = list(records) if isinstance(records, Iterable) else []
    if not scenarios or not all(isinstance(scenario, Mapping) for scenario in scenarios):
        raise ValueError(
            "grid must be a dict of lists, a list of at least one dict, or a DataFrame with a row "
            f"for each scenario; got {grid!r}"
        )
    return [dict(scenario) for scenario in scenarios]


def get_setting_names(scenarios: list[Scenario]) -> list[str]:
    return list(dict.fromkeys(itertools.chain(*scenarios)))


def list_traceable_names(scenarios: list[Scenario]) -> list[list[str]]:
    """The sets of settings to try as traced arguments: all varying numbers, then the floats."""

    def is_always(name: str, kind: type) -> bool:
        values = (scenario.get(name) for scenario in scenarios)
        return all(isinstance(value, kind) and not isinstance(value, bool) for value in values)

    numbers = [
        name
        for name in get_setting_names(scenarios)
        if is_always(name, Real) and len({scenario[name] for scenario in scenarios}) > 1
    ]
    floats = [name for name in numbers if not is_always(name, Integral)]
    return [numbers] * (numbers != floats) + [floats] * bool(floats)


def group_by_static_values(scenarios: list[Scenario], traced_names: list[str]) -> list[list[int]]:
    """The indices of the scenarios that differ only in `traced_names`."""
    groups: dict[Hashable, list[int]] = {}
    for index, scenario in enumerate(scenarios):
        key = frozenset(
            (name, type(value), value if np.isscalar(value) else id(value))
            for name, value in scenario.items()
            if name not in traced_names
        )
        groups.setdefault(key, []).append(index)
    return list(groups.values())


def format_setting(value: Any) -> Any:
    """A setting's value, as a scalar for the frame."""
    if value is None or np.isscalar(value):
        return value
    return getattr(value, "__name__", str(value))


def _convert_to_list(name: str, choices: Any) -> list:
    if isinstance(choices, np.ndarray | jax.Array) and choices.ndim <= 1:
        choices = choices.tolist()
    is_list = isinstance(choices, Iterable) and not isinstance(choices, str)
    if not is_list or not (items := list(choices)):
        raise ValueError(f"grid[{name!r}] must be a list of at least one value; got {choices!r}")
    return items
