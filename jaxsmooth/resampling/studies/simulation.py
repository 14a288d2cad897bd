"""A user's trial, run over a list of scenarios."""

from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array
from jax.tree_util import Partial

from jaxsmooth import batch
from jaxsmooth.batch import fingerprint
from jaxsmooth.batch.random import make_key_data
from jaxsmooth.batch.sizes import check_count
from jaxsmooth.resampling.estimands import get_entry_names
from jaxsmooth.resampling.studies.outputs import flatten_outputs, is_nested
from jaxsmooth.resampling.studies.scenarios import (
    Scenario,
    format_setting,
    get_setting_names,
    group_by_static_values,
    list_traceable_names,
)
from jaxsmooth.runtime.settings import use_jax_settings

LIVE_ARRAYS = 4  # a trial's working memory, in multiples of its largest array
# Optimizing a trial of this many equations repays itself at the runner's default amount of work.
EQUATIONS_PER_COMPILE_COST = 1000


def run_simulation(
    trial: Callable[..., Any], replicates: int, seed: int, scenarios: list[Scenario], **options: Any
) -> pd.DataFrame:
    """The `frame` of `js.simulate`: a row for each scenario and replicate."""
    count, key = check_count("replicates", replicates), make_key_data(seed)
    with use_jax_settings():
        groups = _group_scenarios(trial, scenarios)
    jobs = [
        batch.Job(
            Partial(task, key, table),
            count * len(indices),
            task.float_count,
            compile_cost=task.compile_cost,
        )
        for task, table, indices in groups
    ]
    frames, names = {}, get_setting_names(scenarios)
    for (_, _, indices), outputs in zip(groups, batch.run(jobs, **options), strict=True):
        for position, index in enumerate(indices):
            setting = {name: format_setting(scenarios[index].get(name, np.nan)) for name in names}
            selected = {name: values[position :: len(indices)] for name, values in outputs.items()}
            frames[index] = _build_frame(setting, selected, count)
    return pd.concat([frames[index] for index in sorted(frames)], ignore_index=True)


def _convert_outputs(outputs: Any) -> OrderedDict:
    """A trial's result as arrays by name. A result that is not a dict is a p-value."""
    converted = OrderedDict()
    for name, value in flatten_outputs(outputs if is_nested(outputs) else {"p_value": outputs}):
        if name in converted:
            raise ValueError(f"the trial returns two outputs named {name!r}; rename one")
        try:
            converted[name] = jnp.asarray(value)
        except (TypeError, ValueError) as error:
            raise TypeError(
                "trial must return a p-value, or a dict of numbers, arrays or dicts of them; "
                f"{name!r} is {value!r}"
            ) from error
    if not converted:
        raise TypeError(f"trial must return at least one output; got {outputs!r}")
    return converted


class _Task:
    """The trial with its static settings. Two are equal if they trace to the same program.

    So a new seed compiles nothing, and yet a changed global or constant is never missed.
    """

    def __init__(self, trial: Callable, static: Scenario, table: dict[str, Any]) -> None:
        self.trial = jax.jit(lambda key, traced: _convert_outputs(trial(key, **static, **traced)))
        traced = fingerprint.trace_program(self.__call__, make_key_data(0), table, np.int64(0))
        self.float_count = LIVE_ARRAYS * traced.max_array_size
        self.compile_cost = max(traced.equation_count / EQUATIONS_PER_COMPILE_COST, 1)
        self._identity = (id(trial), traced.digest)

    def __call__(self, key: Array, table: dict[str, Array], index: Array) -> OrderedDict:
        # Settings vary fastest, so that more replicates extend a checkpoint.
        replicate, row = jnp.divmod(index, max(map(len, table.values()), default=1))
        setting = {name: column[row] for name, column in table.items()}
        return self.trial(batch.replicate_key(key, replicate), setting)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Task) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)


def _group_scenarios(
    trial: Callable, scenarios: list[Scenario]
) -> list[tuple[_Task, dict, list[int]]]:
    """Group the scenarios by program, tracing as many numeric settings as the trial allows."""

    def trace_groups(names: list[str]) -> list[tuple[_Task, dict, list[int]]]:
        columns = {name: np.array([scenario[name] for scenario in scenarios]) for name in names}
        groups = []
        for indices in group_by_static_values(scenarios, names):
            table = {name: column[indices] for name, column in columns.items()}
            first = scenarios[indices[0]]
            static = {name: value for name, value in first.items() if name not in names}
            groups.append((_Task(trial, static, table), table, indices))
        return groups

    for names in list_traceable_names(scenarios):
        # A tracer can fail in any way; a bug in the trial is raised again below.
        with suppress(Exception):
            return trace_groups(names)
    return trace_groups([])


def _build_frame(
    setting: dict[str, Any], outputs: dict[str, np.ndarray], count: int
) -> pd.DataFrame:
    columns = [*setting.items(), ("replicate", np.arange(count))]
    for name, output in outputs.items():
        columns += zip(
            get_entry_names(name, output.shape[1:]), output.reshape(count, -1).T, strict=True
        )
    names = pd.Index([name for name, _ in columns])
    if names.has_duplicates:
        raise ValueError(
            f"{names[names.duplicated()][0]!r} names two columns; the settings, the trial's "
            'outputs and "replicate" must all differ'
        )
    return pd.DataFrame(dict(columns), copy=False)
