"""Intervals from a bootstrap's records, computed in blocks of estimands."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pandas as pd
from jax.tree_util import Partial

from jaxsmooth.analysis.effects.contrasts import CONTRAST_KINDS, ParameterSummary
from jaxsmooth.analysis.prediction import INTERVAL_KINDS
from jaxsmooth.analysis.sandwich import compute_covariance_root
from jaxsmooth.analysis.summary import Summary
from jaxsmooth.batch import intervals, sizes
from jaxsmooth.batch.schemes import LeaveOut
from jaxsmooth.core.numerics.validation import check_choice
from jaxsmooth.fitting.protocols import LinearMap, Replication
from jaxsmooth.resampling.bootstrap import BootstrapRefits
from jaxsmooth.resampling.bootstrap_df import compute_variance_correction, get_max_df
from jaxsmooth.resampling.estimands import (
    Estimands,
    build_component_estimands,
    build_linear_estimands,
    build_statistic_estimands,
    stack_record,
)
from jaxsmooth.resampling.plan import build_leave_out_scheme, build_residual_scheme
from jaxsmooth.resampling.replicates import Records, refit_all
from jaxsmooth.runtime.padding import pad_rows

METHODS = ("adjusted", "percentile", "basic", "normal", "studentized", "bca")
TARGETS_PER_RUN = 128
MIN_BAND_DRAWS = 4000


def resolve_method(method: str | None, is_linear: bool) -> str:
    if method is None:
        return "adjusted" if is_linear else "percentile"
    method = "bca" if method == "BCa" else method
    check_choice("method", method, METHODS)
    if not is_linear and method in ("adjusted", "studentized"):
        raise ValueError(
            f"method={method!r} needs the model's standard errors, which only coefficients and "
            'curves have; use "percentile", "basic", "normal" or "bca"'
        )
    return method


def build_estimands(
    boot: BootstrapRefits,
    new: Any,
    kind: str,
    deriv: int,
    method: str,
    statistic: Callable | None,
    options: dict[str, Any],
) -> Estimands:
    """The quantities that the arguments of `Bootstrap.interval` request."""
    replication = boot.replication
    _check_request(replication, new, kind, deriv, method, options)
    options = options | ({"random": False} if replication.groups else {})
    curve = None if new is None else boot.model.build_linear_map(new, deriv, **options)
    if statistic is not None:
        return build_statistic_estimands(replication, curve, statistic)
    return _select_linear_estimands(replication, curve, method)


def build_contrast_table(
    boot: BootstrapRefits, contrasts: LinearMap, kind: str, level: float, method: str | None
) -> pd.DataFrame:
    """Intervals for the rows of `contrasts`."""
    method = resolve_method(method, is_linear=True)
    check_choice("kind", kind, CONTRAST_KINDS)
    _check_request(boot.replication, contrasts, kind, 0, method, {})
    estimands = _select_linear_estimands(boot.replication, contrasts, method)
    return build_interval_table(boot, estimands, method, kind, level)


def get_parameter_summary(boot: BootstrapRefits) -> ParameterSummary:
    deviations = boot.get_successful_records()["parameters"].std(axis=0)
    return ParameterSummary(boot.replication.estimate["parameters"], deviations)


def _select_linear_estimands(
    replication: Replication, curve: LinearMap | None, method: str
) -> Estimands:
    use_unshrunk = replication.has_unshrunk and method in ("adjusted", "studentized")
    return build_linear_estimands(replication, curve, "unshrunk" if use_unshrunk else "parameters")


def _check_request(
    replication: Replication, new: Any, kind: str, deriv: int, method: str, options: dict
) -> None:
    check_choice("kind", kind, INTERVAL_KINDS)
    if kind != "confidence" and method != "adjusted":
        raise ValueError(f'kind={kind!r} needs method="adjusted", and no statistic')
    if new is None and (deriv or options or kind == "prediction"):
        raise ValueError('deriv, kind="prediction" and options of the curve need new rows')
    if replication.groups and options.get("random"):
        raise ValueError(
            "each replicate has different groups, so bootstrap intervals are for the "
            "population; fit.interval(new) gives them for a group"
        )
    if kind == "prediction" and deriv:
        raise ValueError('kind="prediction" is for a new response, which has no derivative')
    if kind == "prediction" and (replication.dependent_units or replication.residual_model is None):
        raise ValueError(
            "a bootstrap prediction interval resamples independent additive errors, which this "
            'model does not have; use fit.interval(new, kind="prediction")'
        )


def summarize_bootstrap(boot: BootstrapRefits, level: float) -> Summary:
    replication = boot.replication

    def stack_hyperparameters(records: Records) -> np.ndarray:
        return np.column_stack([records["lam"], records["edf"], records["sigma"]])

    def tabulate(estimands: Estimands, method: str = "percentile") -> pd.DataFrame:
        return build_interval_table(boot, estimands, method, "confidence", level)

    names = pd.Index([*(f"penalty: {name}" for name in replication.lam_names), "edf", "sigma"])
    finite = np.isfinite(stack_hyperparameters(boot.records)[~boot.failed]).all(axis=0)
    scales = Estimands(names[finite], lambda records: stack_hyperparameters(records)[:, finite])
    coefs = build_estimands(boot, None, "confidence", 0, "adjusted", None, {})
    tables = {"Coefficients": tabulate(coefs, "adjusted"), "Penalties and scale": tabulate(scales)}
    if replication.component_names:
        tables["Variance components"] = tabulate(build_component_estimands(replication))
    facts = {"scheme": boot.plan.name, "replicates": len(boot), "seed": boot.seed, "level": level}
    notes = ["Coefficients are those of k = 0: shrinkage biases them."] * replication.has_unshrunk
    if report := boot.format_failure_report():
        notes.append(f"{report}; the intervals use the rest.")
    return Summary("Bootstrap", facts | boot.count_statuses().to_dict(), tables, notes)


def build_interval_table(
    boot: BootstrapRefits, estimands: Estimands, method: str, kind: str, level: float
) -> pd.DataFrame:
    intervals.check_level(level)
    features = estimands.compute_features(boot.get_successful_records())
    if undefined_count := np.sum(~np.isfinite(np.einsum("ij->i", features))):
        raise ValueError(
            f"the quantity is undefined in {undefined_count:,} of {len(features):,} replicates; "
            'for ridge that is the fit at k = 0, which method="percentile" and the wild scheme '
            "do not need"
        )
    estimate = estimands.compute_values(
        estimands.compute_features(stack_record(boot.replication.estimate))[0]
    )
    if method == "adjusted":
        se, margins = _compute_adjusted_margins(boot, estimands, features, kind, level)
        limits = estimate + margins
    else:
        is_linear = estimands.matrix is not None
        se = (
            estimands.compute_standard_deviations(_compute_covariance(features))
            if is_linear
            else features.std(axis=0, ddof=1)
        )
        limits = np.hstack(
            list(_iterate_classical_limits(boot, estimands, estimate, features, method, level))
        )
    table = estimands.build_frame(estimate, se, limits)
    table.attrs.update(method=method, replicates=len(features), failed=len(boot) - len(features))
    return table


def _compute_adjusted_margins(
    boot: BootstrapRefits, estimands: Estimands, features: np.ndarray, kind: str, level: float
) -> tuple[np.ndarray, np.ndarray]:
    """Standard errors that include smoothing bias, and the limits' offsets from the estimate."""
    from scipy.special import ndtr, ndtri, stdtrit

    assert estimands.matrix is not None
    replication, probability = boot.replication, (1 + level) / 2
    bias = replication.bias_covariance
    targets = np.nan_to_num(estimands.matrix)
    df, factor, missing_variance = compute_variance_correction(replication, boot.plan, targets)
    covariance = _compute_covariance(features)
    variance = estimands.compute_standard_deviations(covariance) ** 2
    squared_bias = 0 if bias is None else estimands.compute_standard_deviations(bias) ** 2
    se = np.sqrt(factor * variance + missing_variance + squared_bias)
    if kind == "confidence":
        return se, np.outer([-1, 1], stdtrit(df, probability) * se)

    generator, uncorrected_se = np.random.default_rng(boot.seed), np.sqrt(variance + squared_bias)
    if kind == "simultaneous":
        # Normal draws, since the replicates of a quantity that depends on few rows are bounded.
        errors = generator.standard_normal((max(len(features), MIN_BAND_DRAWS), len(covariance)))
        errors = errors @ compute_covariance_root(covariance + (0 if bias is None else bias)).T
        maxima = _compute_max_standardized_errors(estimands, errors, uncorrected_se)
        # The band is the pointwise interval at a smaller tail probability, common to all rows.
        tail = min(1 - probability, ndtr(-np.quantile(maxima, level)))
        return se, np.outer([1, -1], stdtrit(df, tail) * se)

    errors = features - features.mean(axis=0)
    if bias is not None:
        errors += generator.standard_normal(errors.shape) @ compute_covariance_root(bias).T
    blocks = (
        estimands.compute_values(errors, block_slice)
        for block_slice in estimands.iterate_blocks(len(errors))
    )
    residuals = build_residual_scheme(replication).residuals
    noise = generator.permutation(np.resize(generator.permutation(residuals), len(errors)))
    limits = np.hstack([intervals.percentile(noise[:, None] - block, level) for block in blocks])
    total_se, max_df = np.sqrt(se**2 + residuals.var()), get_max_df(replication, boot.plan)
    variance_fraction = intervals.standardize_deviations(se, total_se) ** 2
    total_df = np.minimum(
        1 / (variance_fraction**2 / df + (1 - variance_fraction) ** 2 / max_df), max_df
    )
    inflation = intervals.standardize_deviations(
        total_se, np.sqrt(uncorrected_se**2 + residuals.var())
    )
    return total_se, limits * inflation * stdtrit(total_df, probability) / ndtri(probability)


def _compute_max_standardized_errors(
    estimands: Estimands, errors: np.ndarray, se: np.ndarray
) -> np.ndarray:
    """For each row of `errors`, the largest |error|/se over the quantities that are not missing."""
    scale, maxima = np.where(np.isnan(estimands.offset), 0, se), np.zeros(len(errors))
    for block_slice in estimands.iterate_blocks(len(errors)):
        ratios = np.abs(
            intervals.standardize_deviations(
                estimands.compute_values(errors, block_slice), scale[block_slice]
            )
        )
        maxima = np.maximum(maxima, ratios.max(axis=1, initial=0))
    return maxima


def _iterate_classical_limits(
    boot: BootstrapRefits,
    estimands: Estimands,
    estimate: np.ndarray,
    features: np.ndarray,
    method: str,
    level: float,
) -> Iterator[np.ndarray]:
    if method == "studentized":
        yield from _iterate_studentized_limits(boot, estimands, estimate, features, level)
        return
    jackknife_features = (
        estimands.compute_features(boot.jackknife.get_successful_records())
        if method == "bca"
        else features
    )
    for block_slice in estimands.iterate_blocks(max(len(features), len(jackknife_features))):
        values = estimands.compute_values(features, block_slice)
        if method == "percentile":
            yield intervals.percentile(values, level)
        elif method == "bca":
            yield intervals.bca(
                estimate[block_slice],
                values,
                estimands.compute_values(jackknife_features, block_slice),
                level,
            )
        else:
            compute_limits = intervals.basic if method == "basic" else intervals.normal
            yield compute_limits(estimate[block_slice], values, level)


def _iterate_studentized_limits(
    boot: BootstrapRefits,
    estimands: Estimands,
    estimate: np.ndarray,
    features: np.ndarray,
    level: float,
) -> Iterator[np.ndarray]:
    """Replicates are deterministic, so running them again gives their standard errors."""
    assert estimands.matrix is not None
    replication, succeeded = boot.replication, ~boot.failed
    full_sample = Partial(
        LeaveOut.omit_rows, build_leave_out_scheme(replication, np.full(replication.table.n, -1))
    )
    size = TARGETS_PER_RUN if len(estimate) > TARGETS_PER_RUN // 4 else TARGETS_PER_RUN // 4
    size = min(size, max(8 * sizes.BLOCK_FLOATS // len(boot), 1))
    for start in range(0, max(len(estimate), 1), size):
        block_slice = slice(start, start + size)
        targets, target_count = (
            pad_rows(estimands.matrix[block_slice], size),
            len(estimate[block_slice]),
        )
        se = refit_all(replication, full_sample, 1, targets, chunk_size=1)["se"][0, :target_count]
        replicate_se = refit_all(replication, boot.sampler, len(boot), targets)["se"][
            succeeded, :target_count
        ]
        values = estimands.compute_values(features, block_slice)
        yield intervals.studentized(estimate[block_slice], values, se, replicate_se, level)


def _compute_covariance(features: np.ndarray) -> np.ndarray:
    mean = features.mean(axis=0)
    centered = (
        features[block_slice] - mean for block_slice in sizes.iterate_blocks(*features.shape)
    )
    return np.asarray(sum(block.T @ block for block in centered)) / (len(features) - 1)
