"""Batched refits of one model: the code that the bootstrap and the jackknife share."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array
from jax.tree_util import Partial

from jaxsmooth import batch
from jaxsmooth.batch import sizes
from jaxsmooth.core.numerics.status import Status
from jaxsmooth.fitting.protocols import FittedModel, LinearMap, Replication
from jaxsmooth.runtime.padding import get_padded_size

Records = dict[str, np.ndarray]
_LABELS = np.array([status.label for status in Status], dtype=object)
_PANDAS_COPIES_ON_WRITE = not pd.__version__.startswith("2.")


def refit_all(
    replication: Replication,
    sampler: Partial,
    count: int,
    targets: np.ndarray | None = None,
    max_chunk_size: int | None = None,
    **options: Any,
) -> Records:
    """The records of the refits on `sampler(i)`; with `targets`, only their standard errors."""
    float_count = replication.floats_per_replicate + 2 * get_padded_size(replication.table.n)
    float_count += 0 if targets is None else targets.size
    job = batch.Job(
        Partial(_refit, replication.refit, sampler, targets),
        count,
        float_count,
        replication.has_variable_step_count or replication.is_robust,
        max_chunk_size,
    )
    return batch.run([job], **options)[0]


def _refit(refit: Partial, sampler: Partial, targets: Array | None, index: Array) -> dict:
    if targets is None:
        return mask_if_failed(refit(*sampler(index)))
    return {"se": refit(*sampler(index), targets)["se"]}


def mask_if_failed(record: dict[str, Array]) -> dict[str, Array]:
    """Fill a failed refit's record with NaN, so that it cannot be mistaken for a solution."""
    status, finite = record["status"], jnp.isfinite(jnp.sum(record["parameters"]))
    status = jnp.where(finite, status, jnp.maximum(status, int(Status.NOT_CONVERGED)))
    failed = status >= Status.NOT_CONVERGED
    masked = {name: jnp.where(failed, jnp.nan, value) for name, value in record.items()}
    return masked | {"status": status}


def predict_records(linear_map: LinearMap, records: Records) -> np.ndarray:
    """Each record's predictions at the rows of `linear_map`: (records, rows)."""
    count, row_count = len(records["parameters"]), len(linear_map.index)
    sizes.check_result_size(
        f"{count:,} predictions of {row_count:,} rows",
        8 * count * row_count,
        sizes.MAX_GIGABYTES,
        "Predict fewer rows at a time, or call interval(new), which needs no such array.",
    )
    predictions = np.empty((count, row_count))
    for block in sizes.iterate_blocks(count, row_count):
        eta = records["parameters"][block] @ linear_map.matrix.T + linear_map.offset
        if linear_map.effects is not None:
            eta += (linear_map.effects @ records["effects"][block].T).T
        predictions[block] = linear_map.inverse_link(eta)
    return predictions


def _make_read_only(values: np.ndarray) -> np.ndarray:
    values.flags.writeable = False
    return values


@dataclass(eq=False)
class Refits:
    """The records of B refits of `model`, each with a leading axis of length B, and read-only."""

    model: FittedModel
    replication: Replication
    records: Records

    def __post_init__(self) -> None:
        self.records = {name: _make_read_only(values) for name, values in self.records.items()}
        self._tables: dict[str, pd.DataFrame] = {}

    def __len__(self) -> int:
        return len(self.records["status"])

    @property
    def coef(self) -> pd.DataFrame:
        return self.get_table("parameters", self.replication.coef_names, self.replication.coef_map)

    @property
    def failed(self) -> np.ndarray:
        return self.records["status"] >= Status.NOT_CONVERGED

    def count_statuses(self) -> pd.Series:
        counts = pd.Series(np.bincount(self.records["status"], minlength=len(_LABELS)), _LABELS)
        return counts[counts > 0].rename("replicates")

    def predict(self, new: Any, **options: Any) -> np.ndarray:
        """`fit.predict(new)` for each refit: (replicates, rows)."""
        return predict_records(self.model.build_linear_map(new, **options), self.records)

    @cached_property
    def status_labels(self) -> np.ndarray:
        return _make_read_only(_LABELS[self.records["status"]])

    def get_table(
        self, key: str, names: list[str], linear_map: np.ndarray | None = None
    ) -> pd.DataFrame:
        """The record `key`, times `linear_map`. The cached frame makes pandas copy on write."""
        if key not in self._tables:
            values = self.records.get(key, np.empty((len(self), 0)))
            values = values.copy() if linear_map is None else values @ linear_map.T
            values.flags.writeable = _PANDAS_COPIES_ON_WRITE
            index = pd.RangeIndex(len(self), name="replicate")
            self._tables[key] = pd.DataFrame(values, index, names, copy=False)
        return self._tables[key].copy(deep=False)

    def normalize_index(self, i: int) -> int:
        if not -len(self) <= i < len(self):
            raise IndexError(f"there is no replicate {i}; there are {len(self)}")
        return range(len(self))[i]

    def format_failure_report(self) -> str | None:
        failures = self.count_statuses().drop(_LABELS[: Status.NOT_CONVERGED], errors="ignore")
        if failures.empty:
            return None
        causes = ", ".join(f"{count:,} {label}" for label, count in failures.items())
        return f"{failures.sum():,} of {len(self):,} refits failed ({causes})"

    def warn_of_failures(self, consequence: str, stacklevel: int = 3) -> None:
        if self.failed.any():
            warnings.warn(f"{self.format_failure_report()}. {consequence}", stacklevel=stacklevel)

    def get_successful_records(self) -> Records:
        """The records of the successful refits, with a warning if there are others."""
        succeeded = ~self.failed
        if succeeded.sum() < 2:
            cause = self.format_failure_report() or "there is one"
            raise ValueError(f"at least two successful refits are needed, and {cause}")
        if succeeded.all():
            return self.records
        self.warn_of_failures(
            "The result omits them, and is biased if they are not typical samples.", 5
        )
        return {name: values[succeeded] for name, values in self.records.items()}
