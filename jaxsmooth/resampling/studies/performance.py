"""The performance of an estimator in a simulation study, with Monte Carlo errors."""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from jaxsmooth.batch.intervals import check_level
from jaxsmooth.core.numerics.status import Status
from jaxsmooth.resampling.estimands import get_entry_names
from jaxsmooth.resampling.studies.outputs import (
    AUXILIARY_ROLES,
    find_auxiliary_outputs,
    find_role,
    find_status_outputs,
    flatten_outputs,
    remove_array_index,
    split_at_each_key,
)

MEASURES = ("bias", "empirical_se", "rmse", "coverage", "power", "model_se", "summed_mse")


def compute_performance(
    frame: pd.DataFrame, settings: list[str], replicates: int, truth: Any, level: float, null: float
) -> pd.DataFrame:
    """The table of `Study.performance`."""
    check_level(level)
    rows = []
    for start in range(0, len(frame), replicates):
        results = frame.iloc[start : start + replicates]
        setting = {name: results[name].iloc[0] for name in settings}
        truths = truth(**setting) if callable(truth) else truth
        estimands = dict(_iterate_estimands(settings, results, truths))
        summed_errors = _sum_squared_errors(estimands)
        for name, valid in estimands.items():
            measures = _compute_measures(valid, level, null)
            if (errors := summed_errors.get(remove_array_index(name))) is not None:
                measures["summed_mse"] = errors.mean(), errors.sem()
            row = {"estimand": name, "replicates": len(valid), "failed": replicates - len(valid)}
            for measure in MEASURES:
                row[measure], row[f"{measure}_mcse"] = measures.get(measure, (np.nan, np.nan))
            rows.append(setting | row)
    table = pd.DataFrame(rows)
    if table["failed"].any():
        warnings.warn(
            f"up to {table['failed'].max():,} of {replicates:,} replicates failed in a "
            'setting; the measures use the rest, and the column "failed" has the counts',
            stacklevel=3,
        )
    return table


def _iterate_estimands(
    settings: list[str], results: pd.DataFrame, truths: Any
) -> Iterator[tuple[str, pd.DataFrame]]:
    """Each estimand's name, and its successful replicates with a column for each role."""
    outputs = list(results.columns.drop([*settings, "replicate"]))
    available = set(outputs)
    if truths is None:
        true_values = dict.fromkeys(_find_estimates_with_errors(outputs))
    else:
        true_values = dict(_match_truths(results, outputs, truths))
    unused_p_values = dict.fromkeys(name for name in outputs if find_role(name, ("p_value",)))
    for name, truth in true_values.items():
        roles = find_auxiliary_outputs(name, available, list(true_values))
        unused_p_values.pop(roles.get("p_value"), None)
        columns = {role: results[output] for role, output in roles.items() if role != "status"}
        columns |= {"estimate": results[name]} | ({} if truth is None else {"truth": truth})
        yield name, _select_successes(results, columns, find_status_outputs(name, available))
    if truths is not None:
        return
    for name in unused_p_values:
        _check_p_values(results[name])
        columns, statuses = {"p_value": results[name]}, find_status_outputs(name, available)
        yield _get_test_name(name), _select_successes(results, columns, statuses)
    if true_values or unused_p_values:
        return
    if not (status_names := [name for name in outputs if find_role(name, ("status",))]):
        raise ValueError(
            f"none of the outputs {outputs} is a p-value, a status or an estimate with an error. "
            'Pass truth=, or return p-values under the key "p_value"'
        )
    for name in status_names:
        yield name, _select_successes(results, {}, {name})


def _find_estimates_with_errors(outputs: list[str]) -> list[str]:
    """The outputs that are named "estimate", or have a standard error or an interval."""
    candidates, available = _remove_auxiliaries(outputs), set(outputs)
    return [
        name
        for name in candidates
        if _is_named_estimate(name)
        or {"se", "lower"} & set(find_auxiliary_outputs(name, available, candidates))
    ]


def _match_truths(results: pd.DataFrame, outputs: list[str], truths: Any) -> Iterator[tuple]:
    """Each estimate's name, and its true value or values."""
    if not isinstance(truths, Mapping):
        truths = dict.fromkeys(_get_default_outputs(outputs), truths)
    for name, truth in flatten_outputs(truths):
        arrays = [name]
        if name not in outputs and name not in map(remove_array_index, outputs):
            nested = [output for output in outputs if output.startswith(f"{name}.")]
            if not nested:
                raise ValueError(f"truth names {name!r}, but the trial's outputs are {outputs}")
            arrays = _get_default_outputs(nested)
        for array in arrays:
            entries = [entry for entry in outputs if array in (entry, remove_array_index(entry))]
            is_array = np.ndim(truth) > 0
            if is_array and get_entry_names(array, np.shape(truth)) != entries:
                raise ValueError(
                    f"the truth for {array!r} has shape {np.shape(truth)}, but that output has "
                    f"{len(entries)} entries, up to {entries[-1]}"
                )
            for index, entry in enumerate(entries):
                value = np.ravel(truth)[index] if is_array else truth
                subscript = entry.removeprefix(remove_array_index(entry))
                yield entry, _get_true_values(results, value, subscript)


def _get_default_outputs(outputs: list[str]) -> list[str]:
    """The outputs that a bare truth is for: those named "estimate", or those with one name."""
    names = list(dict.fromkeys(map(remove_array_index, _remove_auxiliaries(outputs))))
    if estimates := list(filter(_is_named_estimate, names)):
        return estimates
    if not names:
        raise ValueError(f"none of the outputs {outputs} is an estimate, so omit truth")
    if len({split_at_each_key(name)[-1].key for name in names}) > 1:
        raise ValueError(f"truth is ambiguous among the outputs {names}: pass {{name: truth}}")
    return names


def _remove_auxiliaries(outputs: list[str]) -> list[str]:
    return [name for name in outputs if find_role(name, AUXILIARY_ROLES) is None]


def _is_named_estimate(name: str) -> bool:
    return any(split.key == "estimate" for split in split_at_each_key(name))


def _get_test_name(output: str) -> str:
    """The name of a p-value without that role: "x" for "p_value.x" or "x_p_value"."""
    split = find_role(output, ("p_value",))
    assert split is not None
    prefix, key, suffix = split
    if key != "p_value":
        return prefix + key.removesuffix("_p_value") + suffix
    return prefix[:-1] + suffix if prefix else output.removeprefix("p_value.")


def _get_true_values(results: pd.DataFrame, truth: Any, subscript: str) -> Any:
    if not isinstance(truth, str):
        return None if truth is None else float(truth)
    for column in (truth + subscript, truth):
        if column in results:
            return results[column]
    raise ValueError(f"truth={truth!r} is neither a setting nor an output of the trial")


def _check_p_values(values: pd.Series) -> None:
    if values.dtype == bool or ((values < 0) | (values > 1)).any():
        raise ValueError(
            f"{values.name!r} ranges from {values.min()} to {values.max()}, so it is not a "
            'p-value. A trial names any other output, as in {"estimate": value}'
        )


def _select_successes(
    results: pd.DataFrame, columns: dict[str, Any], statuses: set[str]
) -> pd.DataFrame:
    """`columns` at the replicates with no NaN, a finite estimate and no failed status."""
    table = pd.DataFrame(columns, results.index, dtype=float)
    is_valid = table.notna().all(axis=1) & np.isfinite(table.get("estimate", 0))
    for name in statuses:
        if results[name].dtype == bool:
            raise ValueError(
                f"{name!r} is boolean, but a status is a code of core.Status, such as "
                "jnp.where(converged, core.Status.CONVERGED, core.Status.NOT_CONVERGED)"
            )
        is_valid &= results[name] < Status.NOT_CONVERGED
    return table[is_valid]


def _sum_squared_errors(estimands: dict[str, pd.DataFrame]) -> dict[str, pd.Series]:
    """For each output, the sum over its entries; NaN in a replicate in which one failed."""
    sums: dict[str, pd.Series] = {}
    for name, valid in estimands.items():
        if "truth" in valid:
            array = remove_array_index(name)
            sums[array] = sums.get(array, 0) + (valid["estimate"] - valid["truth"]) ** 2
    return sums


def _compute_measures(
    valid: pd.DataFrame, level: float, null: float
) -> dict[str, tuple[float, float]]:
    """Each measure that the columns of `valid` determine, and its Monte Carlo error."""
    from scipy.special import ndtri

    measures = {}
    if "se" in valid:
        measures["model_se"] = valid["se"].mean(), valid["se"].sem()
    if "se" in valid and not {"lower", "upper"} <= set(valid):
        margin = ndtri((1 + level) / 2) * valid["se"]
        valid = valid.assign(lower=valid["estimate"] - margin, upper=valid["estimate"] + margin)
    has_interval = {"lower", "upper"} <= set(valid)
    if "estimate" in valid:
        error = valid["estimate"] - valid.get("truth", 0)
        deviation, squares = error.std(), (error - error.mean()) ** 2
        measures["empirical_se"] = deviation, _compute_root_mcse(squares, deviation)
    if "truth" in valid:
        rmse = np.sqrt((error**2).mean())
        measures["bias"] = error.mean(), error.sem()
        measures["rmse"] = rmse, _compute_root_mcse(error**2, rmse)
    if "truth" in valid and has_interval:
        is_covered = valid["truth"].between(valid["lower"], valid["upper"])
        measures["coverage"] = _compute_proportion(is_covered)
    if "p_value" in valid:
        measures["power"] = _compute_proportion(valid["p_value"] < 1 - level)
    elif has_interval:
        measures["power"] = _compute_proportion((null < valid["lower"]) | (valid["upper"] < null))
    return measures


def _compute_root_mcse(squares: pd.Series, root: float) -> float:
    """The delta-method error of a root mean square. It does not assume normal estimates."""
    return squares.sem() / (2 * root) if root else 0.0


def _compute_proportion(events: pd.Series) -> tuple[float, float]:
    proportion = events.mean()
    return proportion, np.sqrt(proportion * (1 - proportion) / max(len(events), 1))
