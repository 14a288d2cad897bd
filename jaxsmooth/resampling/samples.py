"""The data set that is equivalent to one replicate's response and counts."""

import numpy as np
import pandas as pd

from jaxsmooth.data.columns import WEIGHTS
from jaxsmooth.fitting.protocols import Replication
from jaxsmooth.formula.parser import Formula, format_term


def build_repeated_rows(
    model: Replication, formula: Formula, y: np.ndarray, counts: np.ndarray
) -> pd.DataFrame:
    """Repeat each row `counts` times. Each copy of a group or series gets a distinct label."""
    repeats = np.rint(counts).astype(int)
    frame = model.table.with_response(y).iloc[np.repeat(np.arange(len(y)), repeats)]
    copy_index = np.arange(len(frame)) - np.repeat(np.cumsum(repeats) - repeats, repeats)
    if not model.dependent_units or not copy_index.any():
        return frame
    factors = [term.factors for term in (*formula.randoms[:1], formula.correlation) if term]
    frame = frame.copy()
    for column in {_find_column_to_relabel(formula, labels) for labels in factors}:
        frame[column] = _relabel_groups(frame[column], model.table.frame[column], copy_index)
    return frame


def build_reweighted_rows(model: Replication, counts: np.ndarray) -> pd.DataFrame:
    """The data with a column of precision weights, multiplied by fractional counts."""
    if not model.counts_act_as_weights:
        raise ValueError(
            "a Bayesian replicate counts each row a fractional number of times, and for this model "
            "no data set is equivalent; pass counts(i) to core's counts="
        )
    frame = model.table
    weights = counts if frame.weights is None else counts * frame.weights
    return frame.with_response(frame.y).assign(**{WEIGHTS: weights})


def _find_column_to_relabel(formula: Formula, factors: tuple[str, ...]) -> str:
    """A column of the grouping factor that no other part of the model reads."""
    slopes = (label for random in formula.randoms for labels in random.terms for label in labels)
    predictor_columns = formula.get_predictor_columns(random=False) + formula.get_columns(slopes)
    for column in formula.get_columns(factors):
        if column not in predictor_columns:
            return column
    raise ValueError(
        f"repeated groups of {format_term(factors)!r} cannot get new labels, as the model also "
        "uses those values as a predictor; group by a copy of the column"
    )


def _relabel_groups(labels: pd.Series, original: pd.Series, copy_index: np.ndarray) -> np.ndarray:
    """Return a distinct label for each copy. Copy 0 keeps its label, so `predict` matches it."""
    if pd.api.types.is_integer_dtype(labels.dtype):
        span = int(original.max()) - int(original.min()) + 1
        if int(original.max()) + span * int(copy_index.max()) < 2**63:
            return labels.to_numpy(np.int64) + span * copy_index
    separator = "#"
    while any(separator in str(label) for label in original.unique()):
        separator += "#"
    renamed = [
        f"{old}{separator}{k + 1}" if k else old for old, k in zip(labels, copy_index, strict=True)
    ]
    return np.array(renamed, dtype=object)
