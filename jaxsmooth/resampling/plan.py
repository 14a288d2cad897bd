"""Validation of the requested resampling scheme, and construction of its arrays."""

from __future__ import annotations

import warnings
from typing import Any, NamedTuple, cast

import numpy as np
import pandas as pd

from jaxsmooth import batch
from jaxsmooth.batch.schemes import LeaveOut
from jaxsmooth.core.numerics.validation import check_choice
from jaxsmooth.data.dataframes import convert_column
from jaxsmooth.fitting.protocols import Replication
from jaxsmooth.runtime.padding import get_padded_size, pad_rows

# Each scheme, and the keyword that it needs.
SCHEMES = {
    "pairs": None,
    "residual": None,
    "wild": None,
    "wild-mammen": None,
    "parametric": None,
    "bayesian": None,
    "cluster": "cluster",
    "wild-cluster": "cluster",
    "stratified": "strata",
    "block": "block_length",
}
FROM_RESIDUALS = ("residual", "wild", "wild-mammen", "wild-cluster")
COUNT_SCHEMES = ("pairs", "bayesian", "cluster", "stratified", "block")
CLUSTER_SAFE_SCHEMES = ("parametric", "cluster", "wild-cluster")
_SCHEME_BY_KEYWORD = {"cluster": "cluster", "strata": "stratified", "block_length": "block"}


class ResamplingPlan(NamedTuple):
    """A scheme that is valid for its model."""

    name: str
    clusters: np.ndarray | None = None  # codes, one per row
    strata: np.ndarray | None = None
    block_length: int | None = None

    @classmethod
    def from_arguments(
        cls, replication: Replication, name: str | None, **keywords: Any
    ) -> ResamplingPlan:
        provided = [keyword for keyword, value in keywords.items() if value is not None]
        if name is None:
            name = _SCHEME_BY_KEYWORD[provided[0]] if provided else replication.default_scheme
        check_choice("scheme", name, SCHEMES)
        required_keyword = SCHEMES[name]
        for keyword in provided:
            if keyword != required_keyword:
                raise ValueError(f"scheme={name!r} does not use {keyword}=")
        _check_scheme(replication, name)
        if (
            required_keyword
            and not provided
            and not (required_keyword == "cluster" and replication.dependent_units)
        ):
            raise ValueError(f"scheme={name!r} needs {required_keyword}=")
        if name in COUNT_SCHEMES and replication.uses_cross_validation:
            alternative = "parametric" if replication.residual_model is None else "wild"
            warnings.warn(
                f"scheme={name!r} repeats rows, which misleads GCV and leave-one-out CV into too "
                f"little penalty; use scheme={alternative!r}, or choose the penalty by REML",
                stacklevel=4,
            )
        if required_keyword == "cluster":
            return cls(name, clusters=get_cluster_codes(replication, keywords["cluster"]))
        if required_keyword == "strata":
            return cls(name, strata=encode_labels(replication, "strata", keywords["strata"]))
        return cls(name, block_length=keywords["block_length"])

    def get_independent_units(self, row_count: int) -> np.ndarray | None:
        """Each row's cluster, or its block of consecutive rows; None if rows are independent."""
        if self.block_length is None:
            return self.clusters
        return np.arange(row_count) // self.block_length

    def build_scheme(self, replication: Replication) -> batch.Scheme:
        """The scheme on the model's padded rows."""
        y = replication.table.y
        match self.name:
            case "pairs":
                return _pad_scheme(batch.pairs(y))
            case "bayesian":
                return _pad_scheme(batch.bayesian(y))
            case "cluster":
                return _pad_scheme(batch.cluster(y, self.clusters))
            case "stratified":
                return _pad_scheme(batch.stratified(y, self.strata))
            case "block":
                return _pad_scheme(batch.block(y, cast(int, self.block_length)))
            case "parametric":
                return batch.parametric(replication.simulate, len(y))._replace(
                    row_mask=_build_row_mask(len(y))
                )
            case "residual":
                return _pad_scheme(build_residual_scheme(replication))
        assert replication.residual_model is not None
        multiplier = "mammen" if self.name == "wild-mammen" else "rademacher"
        return _pad_scheme(batch.wild(y, *replication.residual_model(), multiplier, self.clusters))


def build_residual_scheme(replication: Replication) -> batch.schemes.Residual:
    assert replication.residual_model is not None
    frame, weights = replication.table, replication.error_weights
    weights = frame.weights if weights is None else weights
    scheme = batch.residual(
        frame.y, *replication.residual_model(), weights, not replication.is_robust
    )
    if (is_rejected := replication.is_rejected) is None:
        return scheme
    # A rejected row keeps its response: on the fit, its leverage would reduce the variance.
    return scheme._replace(
        fitted=np.where(is_rejected, frame.y, scheme.fitted),
        residuals=scheme.residuals[~is_rejected],
        row_scale=scheme.row_scale * ~is_rejected,
        n=np.int64(np.sum(~is_rejected)),
    )


def build_leave_out_scheme(replication: Replication, codes: np.ndarray) -> LeaveOut:
    return _pad_scheme(LeaveOut(replication.table.y, np.ones(len(codes)), codes))


def get_cluster_codes(replication: Replication, cluster: Any) -> np.ndarray:
    """Codes of the clusters, which must not split a group. The default is the coarsest factor."""
    _check_independent_levels(replication)
    if cluster is None:
        cluster = min(replication.dependent_units.values(), key=np.max)
    codes = encode_labels(replication, "cluster", cluster)
    if codes.max() == 0 and replication.series is not None:
        raise ValueError(
            'the rows form one cluster, so none are independent: only scheme="parametric" is '
            "valid, and there is no jackknife."
        )
    for name, groups in replication.dependent_units.items():
        cluster_by_group = np.empty(groups.max() + 1, codes.dtype)
        cluster_by_group[groups] = codes
        if (cluster_by_group[groups] != codes).any():
            raise ValueError(
                f"the clusters split {name}, so they are not independent. Pass as "
                "cluster= a factor in which every grouping factor is nested; with crossed factors "
                'only scheme="parametric" is valid, and there is no jackknife.'
            )
    return codes


def _check_independent_levels(replication: Replication) -> None:
    if replication.related_factors:
        raise ValueError(
            f"the levels of {replication.related_factors[0]!r} have a known covariance, so they "
            'are not independent: only scheme="parametric" is valid, and there is no jackknife.'
        )


def _check_scheme(replication: Replication, name: str) -> None:
    if name in FROM_RESIDUALS and replication.residual_model is None:
        raise ValueError(
            f"scheme={name!r} adds residuals to fitted values, which gives responses that this "
            'family cannot have; use "parametric", "pairs" or "cluster"'
        )
    if name != "parametric":
        _check_independent_levels(replication)
    if replication.series is not None and name not in CLUSTER_SAFE_SCHEMES:
        raise ValueError(
            f"scheme={name!r} treats rows as independent, but their errors are AR(1); use "
            '"parametric", or for several series "cluster" or "wild-cluster"'
        )
    factors = ", ".join(map(repr, replication.groups))
    if replication.groups and name not in CLUSTER_SAFE_SCHEMES:
        raise ValueError(
            f"scheme={name!r} treats rows as independent, but they share the random effects of "
            f'{factors}; use "parametric", "cluster" or "wild-cluster"'
        )
    if name == "cluster" and len(replication.groups) > 1:
        raise ValueError(
            f'scheme="cluster" repeats the groups of one factor, and the model has {factors}; use '
            '"parametric", or "wild-cluster" if they are nested'
        )


def encode_labels(replication: Replication, keyword: str, labels: Any) -> np.ndarray:
    """Codes 0, 1, … for the rows used, from a column's name, a Series or an array."""
    frame = replication.table
    if isinstance(labels, str):
        if labels not in replication.groups and labels not in frame.frame:
            raise ValueError(
                f"{keyword}={labels!r} is not a column that the formula uses, and a fit keeps no "
                f"others; pass the column itself, as in {keyword}=data[{labels!r}]"
            )
        labels = replication.groups[labels] if labels in replication.groups else frame.frame[labels]
    elif isinstance(labels, pd.Series) and labels.index.is_unique:
        labels = labels.reindex(frame.index)
    elif hasattr(labels, "__array__") and not hasattr(labels, "isna"):
        labels = convert_column(labels)
    if np.shape(labels) != (frame.n,):
        raise ValueError(
            f"{keyword} must have a label for each of the {frame.n} rows that the fit used; got "
            f"shape {np.shape(labels)}. A Series with a unique index is matched to those rows."
        )
    codes = pd.factorize(pd.Series(labels))[0]
    if codes.min() < 0:
        raise ValueError(f"{keyword} has no label for row {frame.index[np.argmin(codes)]!r}")
    return codes


def _build_row_mask(n: int) -> np.ndarray:
    return pad_rows(np.ones(n), get_padded_size(n))


def _pad_scheme(scheme: Any) -> Any:
    return scheme._make(
        pad_rows(field, get_padded_size(len(field))) if field.ndim else field for field in scheme
    )
