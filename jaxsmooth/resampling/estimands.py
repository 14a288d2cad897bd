"""The targets of bootstrap intervals: coefficients, curves, variances or a user's statistic."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array

from jaxsmooth.analysis.quantiles import transform_to_response_scale
from jaxsmooth.batch import sizes
from jaxsmooth.fitting.protocols import LinearMap, Replication
from jaxsmooth.resampling.replicates import Records
from jaxsmooth.runtime.settings import use_jax_settings


class Replicate(NamedTuple):
    """The argument of `statistic=`: one refit, as JAX arrays in the order of the result's columns.

    Attributes:
        coef: (p,) coefficients.
        lam: (J,) penalty parameters.
        edf: The effective degrees of freedom, a scalar.
        sigma: The residual scale, a scalar.
        components: (c,) variance components.
        curve: (m,) response-scale predictions at the rows of `new`, or None without `new`.
    """

    coef: Array
    lam: Array
    edf: Array
    sigma: Array
    components: Array
    curve: Array | None


@dataclass(frozen=True)
class Estimands:
    """inverse_link(features(records) @ matrix.T + offset), where no matrix means the identity."""

    index: pd.Index
    compute_features: Callable[[Records], np.ndarray]
    matrix: np.ndarray | None = None
    offset: np.ndarray | float = 0.0
    inverse_link: Callable[[np.ndarray], np.ndarray] = np.asarray

    def compute_values(self, features: np.ndarray, part: slice = slice(None)) -> np.ndarray:
        """Return the estimands in the slice `part`, before the offset and the inverse link."""
        return features[..., part] if self.matrix is None else features @ self.matrix[part].T

    def iterate_blocks(self, replicates: int) -> Iterator[slice]:
        return sizes.iterate_blocks(len(self.index), replicates)

    def compute_standard_deviations(self, covariance: np.ndarray) -> np.ndarray:
        """Standard deviations of linear quantities, from the covariance of the features."""
        assert self.matrix is not None
        rows = (self.matrix[part] for part in self.iterate_blocks(len(covariance)))
        variances = [np.einsum("ij,ij->i", block @ covariance, block) for block in rows]
        return np.sqrt(np.concatenate(variances).clip(0))

    def build_frame(self, estimate: np.ndarray, se: np.ndarray, limits: np.ndarray) -> pd.DataFrame:
        """Return the response-scale table, from link-scale values that exclude the offset."""
        estimate, se, lower, upper = transform_to_response_scale(
            self.inverse_link, estimate + self.offset, se, *(limits + self.offset)
        )
        columns = {"estimate": estimate, "se": se, "lower": lower, "upper": upper}
        return pd.DataFrame(columns, self.index.copy())


def build_linear_estimands(model: Replication, curve: LinearMap | None, key: str) -> Estimands:
    """The curve, or else the coefficients, of the records' "parameters" or "unshrunk"."""
    if curve is None:
        return Estimands(pd.Index(model.coef_names), lambda records: records[key], model.coef_map)
    return Estimands(
        curve.index, lambda records: records[key], curve.matrix, curve.offset, curve.inverse_link
    )


def build_component_estimands(model: Replication) -> Estimands:
    if not model.component_names:
        raise ValueError("this model has no variance components")
    return Estimands(pd.Index(model.component_names), lambda records: records["components"])


def build_statistic_estimands(
    model: Replication, curve: LinearMap | None, statistic: Callable
) -> Estimands:
    """The outputs of `statistic(Replicate)`: a number, an array or a dict of them."""
    names: list[str] = []

    def flatten_statistic(replicate: Replicate) -> Array:
        outputs = statistic(replicate)
        named_outputs = outputs if isinstance(outputs, Mapping) else {"statistic": outputs}
        arrays = {name: jnp.asarray(value, float) for name, value in named_outputs.items()}
        names[:] = [entry for name in arrays for entry in get_entry_names(name, arrays[name].shape)]
        return jnp.concatenate([array.ravel() for array in arrays.values()])

    batched = jax.jit(jax.vmap(flatten_statistic))
    floats_per_replicate = len(model.coef_map) + (0 if curve is None else len(curve.index))
    batch_size = int(np.clip(sizes.BLOCK_FLOATS // floats_per_replicate, 1, 1024))

    def compute_features(records: Records) -> np.ndarray:
        count, parts = len(records["status"]), []
        for start in range(0, count, batch_size):
            rows = np.minimum(
                np.arange(start, start + batch_size), count - 1
            )  # padded to compile once
            with use_jax_settings():
                parts.append(np.asarray(batched(_build_replicates(model, curve, records, rows))))
        values = np.concatenate(parts)[:count]
        if nonfinite_count := np.sum(~np.isfinite(values).all(axis=1)):
            raise ValueError(
                f"statistic is NaN or infinite for {nonfinite_count:,} of {count:,} fits"
            )
        return values

    compute_features(stack_record(model.estimate))
    return Estimands(pd.Index(names), compute_features)


def stack_record(record: Records) -> Records:
    return {name: np.asarray(value)[None] for name, value in record.items()}


def get_entry_names(name: str, shape: tuple[int, ...]) -> list[str]:
    """`name` for a scalar, and `name[i]` or `name[i,j]` for each entry of an array."""
    if not shape:
        return [name]
    return [f"{name}[{','.join(map(str, index))}]" for index in np.ndindex(shape)]


def _build_replicates(
    model: Replication, curve: LinearMap | None, records: Records, rows: np.ndarray
) -> Replicate:
    parameters = records["parameters"][rows]
    fields: list[Any] = [parameters @ model.coef_map.T]
    fields += [records[name][rows] for name in ("lam", "edf", "sigma")]
    fields.append(records["components"][rows] if model.component_names else parameters[:, :0])
    fields.append(curve and curve.inverse_link(parameters @ curve.matrix.T + curve.offset))
    return Replicate(*fields)
