"""Known covariances between the levels of grouping factors, such as kinship matrices."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
import pandas as pd

from jaxsmooth.core.model.builder import MAX_COLUMNS
from jaxsmooth.core.model.spec import RandomInput
from jaxsmooth.core.numerics.validation import check_choice
from jaxsmooth.data.label_matching import format_truncated_list
from jaxsmooth.data.levels import cross_factors, factorize, match_crossed_levels
from jaxsmooth.formula.parser import RandomTerm

Covariances: TypeAlias = Mapping[str, pd.DataFrame] | None

TOLERANCE = 1e-6  # relative, on asymmetry and negative eigenvalues; it allows for float32 input
RANK_TOLERANCE = 1e-12
MIN_RELATIVE_WEIGHT = 1e-4  # a lower weight would hide a level's eigenvalues in rounding error


@dataclass(frozen=True, eq=False)
class LevelCovariance:
    """K, and once it is aligned with data, a root whose columns are orthogonal on those data.

    The levels that have data come first. On them root·root' is K, and root'·diag(weights)·root is
    diagonal. The other rows of `root` are the regression of the other levels' effects on theirs.
    """

    levels: pd.Index
    matrix: np.ndarray
    weights: np.ndarray  # of the levels that have data
    root: np.ndarray  # (levels, rank)

    def compute_residual_variances(self) -> np.ndarray:
        """What `root` leaves of each level's variance, and last that of an unseen level."""
        variances, count = np.diag(self.matrix), len(self.weights)
        residual = variances[count:] - np.einsum("ij,ij->i", self.root[count:], self.root[count:])
        return np.concatenate([np.zeros(count), residual.clip(0), [variances[:count].mean()]])


class AlignedCovariances(NamedTuple):
    covariances: dict[str, LevelCovariance]
    random_levels: tuple[pd.Index, ...]  # each term's, with those that have no data appended


def read_covariances(
    covariances: Covariances, terms: Sequence[RandomTerm]
) -> dict[str, LevelCovariance]:
    """Validate and copy the `covariances` argument of `js.fit`."""
    if covariances is None:
        return {}
    if not isinstance(covariances, Mapping):
        raise TypeError(
            'covariances must map grouping factors to matrices, as in {"id": K}; got '
            f"{type(covariances).__name__}"
        )
    factors = {term.group: term.factors for term in terms}
    if covariances and not factors:
        raise ValueError("covariances needs a random term in the formula, such as (1 | id)")
    for name in covariances:
        check_choice("a key of covariances", name, factors)
    return {name: _read_matrix(name, factors[name], table) for name, table in covariances.items()}


def align_covariances(
    covariances: Mapping[str, LevelCovariance],
    terms: Sequence[RandomTerm],
    levels: Sequence[pd.Index],
    randoms: Sequence[RandomInput],
    weights: np.ndarray | None,
) -> AlignedCovariances:
    """Decompose each covariance for the `levels` and rows of its factor's first term."""
    aligned, groups = {}, [term.group for term in terms]
    for name, covariance in covariances.items():
        index = groups.index(name)
        codes, values = randoms[index]
        row_weights = values[:, 0] ** 2 * (1 if weights is None else weights)
        aligned[name] = _align(name, covariance, levels[index], np.bincount(codes, row_weights))
    pairs = zip(groups, levels, strict=True)
    return AlignedCovariances(
        aligned, tuple(aligned[name].levels if name in aligned else old for name, old in pairs)
    )


def _read_matrix(name: str, factors: Sequence[str], table: pd.DataFrame) -> LevelCovariance:
    subject = f"covariances[{name!r}]"
    if not isinstance(table, pd.DataFrame):
        raise TypeError(
            f"{subject} must be a pandas DataFrame with the levels as its index and columns, as in "
            f"pd.DataFrame(K, levels, levels); got {type(table).__name__}"
        )
    if table.shape[0] != table.shape[1] or table.empty:
        raise ValueError(f"{subject} must be square and not empty; got shape {table.shape}")
    levels, columns = (_read_labels(subject, factors, labels) for labels in table.axes)
    order = match_crossed_levels(columns, levels)
    if (order < 0).any():
        raise ValueError(
            f"{subject} must have the same levels as its index and columns, but has no column for "
            f"{format_truncated_list(levels[order < 0].tolist(), 5)}"
        )
    try:
        matrix = table.to_numpy(float, na_value=np.nan)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{subject} must contain only numbers: {error}") from None
    matrix = matrix.T.take(order, axis=0).T

    def describe_entry(flat_index: np.integer, transposed: bool = False) -> str:
        i, j = divmod(int(flat_index), len(levels))[:: -1 if transposed else 1]
        return f"{matrix[i, j]:.6g} at {levels[[i, j]].tolist()}"

    magnitude = max(matrix.max(), -matrix.min())
    if not np.isfinite(magnitude):
        entry = describe_entry(np.isfinite(matrix).argmin())
        raise ValueError(f"{subject} must be finite, but is {entry}")
    if (asymmetry := matrix - matrix.T).max() > TOLERANCE * magnitude:
        entries = (describe_entry(asymmetry.argmax(), transposed) for transposed in (False, True))
        raise ValueError(f"{subject} is not symmetric: it is {' and '.join(entries)}")
    return LevelCovariance(levels, matrix, np.zeros(0), np.zeros((len(levels), 0)))


def _read_labels(subject: str, factors: Sequence[str], labels: pd.Index) -> pd.Index:
    """`labels` in the form that the encoder gives to a factor's levels."""
    if labels.nlevels != len(factors):
        raise ValueError(
            f"{subject} needs an index and columns with one level for each of {list(factors)}; "
            f"they have {labels.nlevels}"
        )
    margins = [pd.Series(labels.get_level_values(i)) for i in range(len(factors))]
    if any(margin.hasnans for margin in margins):
        raise ValueError(f"{subject} has a missing label in its index or columns")
    if labels.has_duplicates:
        raise ValueError(f"{subject} repeats the level {labels[labels.duplicated()].tolist()[0]!r}")
    codes, levels = cross_factors(list(map(factorize, factors, margins)))
    return levels[codes]


def _align(
    name: str, covariance: LevelCovariance, observed: pd.Index, weights: np.ndarray
) -> LevelCovariance:
    levels, matrix, count = covariance.levels, covariance.matrix, len(observed)
    indices = match_crossed_levels(levels, observed)
    if (is_missing := indices < 0).any():
        raise ValueError(
            f"covariances[{name!r}] lacks {is_missing.sum()} of the {count} levels of {name!r} in "
            f"the data: {format_truncated_list(observed[is_missing].tolist(), 5)}. Its levels are "
            f"{format_truncated_list(levels.tolist(), 3)}"
        )
    if (is_repeated := pd.Index(indices).duplicated(keep=False)).any():
        raise ValueError(
            f"The levels {format_truncated_list(observed[is_repeated].tolist(), 2)} of {name!r} "
            f"match the same level of covariances[{name!r}]. Use one spelling"
        )
    if count > MAX_COLUMNS:
        raise ValueError(
            f"{name!r} has data for {count:,} levels, and with a known covariance the limit is "
            f"{MAX_COLUMNS:,}"
        )
    weights = (weights / (weights.max() or 1)).clip(MIN_RELATIVE_WEIGHT)
    if not np.array_equal(indices, np.arange(count)):
        order = np.append(indices, np.setdiff1d(np.arange(len(levels)), indices))
        levels, matrix = levels[order], matrix[order][:, order]
    elif len(covariance.weights) == count and np.allclose(covariance.weights, weights, 1e-13, 0):
        return covariance  # a refit shares the root, and saved coefficients depend on it
    return LevelCovariance(levels, matrix, weights, _compute_root(name, matrix, weights))


def _compute_root(name: str, matrix: np.ndarray, weights: np.ndarray) -> np.ndarray:
    count, scale = len(weights), np.sqrt(weights)[:, None]
    scaled = matrix[:count, :count]
    if not scaled.any():
        raise ValueError(f"covariances[{name!r}] is zero for every level that has data")
    values, vectors = np.linalg.eigh(scaled if weights.min() == 1 else scaled * scale * scale.T)
    if values[0] < -TOLERANCE * values[-1] or (count < len(matrix) and _is_indefinite(matrix)):
        smallest, largest = np.linalg.eigvalsh(matrix)[[0, -1]]
        raise ValueError(
            f"covariances[{name!r}] is not positive semi-definite: its eigenvalues range from "
            f"{smallest:.3g} to {largest:.3g}. If rounding is the cause, add {-smallest:.3g} to "
            "its diagonal"
        )
    first = np.searchsorted(values, max(RANK_TOLERANCE * values[-1], -values[0]), side="right")
    deviations, vectors = np.sqrt(values[first:]), vectors[:, first:]
    root = np.empty((len(matrix), len(deviations)))
    np.multiply(vectors, deviations, out=root[:count])
    root[:count] /= scale
    root[count:] = matrix[count:, :count] * scale.T @ vectors / deviations
    return root


def _is_indefinite(matrix: np.ndarray) -> bool:
    try:
        np.linalg.cholesky(matrix + TOLERANCE * np.linalg.norm(matrix) * np.eye(len(matrix)))
    except np.linalg.LinAlgError:
        return True
    return False
