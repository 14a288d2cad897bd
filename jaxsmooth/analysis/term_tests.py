"""Tables of the tests that a fit's terms are zero."""

import numpy as np
import pandas as pd

from jaxsmooth.analysis.small_sample import build_inference
from jaxsmooth.analysis.term_layout import build_hypotheses, get_term_labels
from jaxsmooth.core.numerics.namespaces import compute_whitening_matrix
from jaxsmooth.fitting.estimate import Estimate
from jaxsmooth.formula.parser import format_term


def build_term_table(estimate: Estimate) -> pd.DataFrame:
    """One row per smooth component: edf, ref_df, statistic and p_value."""
    labels = pd.Index([each.label for each in estimate.builder.spec.components], name="term")
    values = np.empty((4, 0))
    if len(labels):
        inference = build_inference(estimate)
        ref_df, _, statistic, p_value = inference.test_smooths()
        values = np.array([inference.compute_smooth_edf(), ref_df, statistic, p_value])
    table = pd.DataFrame(values.T, labels, ["edf", "ref_df", "statistic", "p_value"])
    table.attrs["statistic"] = "χ²"
    return table


def build_parametric_table(estimate: Estimate, test_type: int = 3) -> pd.DataFrame:
    """One row per parametric term: num_df, den_df, statistic and p_value of its Wald test."""
    if test_type not in (2, 3):
        raise ValueError(f"type must be 2 or 3; got {test_type!r}")
    hypotheses = build_hypotheses(estimate.builder)
    if test_type == 2:
        hypotheses = _build_type_2_hypotheses(estimate, hypotheses)
    labels = pd.Index(get_term_labels(estimate.builder)[: len(hypotheses)], name="term")
    table = pd.DataFrame(build_inference(estimate).test_hypotheses(hypotheses)._asdict(), labels)
    is_chi_square = np.isinf(estimate.residual_df) and not estimate.builder.has_dependent_rows
    if is_chi_square:
        table["statistic"] *= table["num_df"]
    table.attrs["statistic"] = "χ²" if is_chi_square else "F"
    return table


def _build_type_2_hypotheses(
    estimate: Estimate, hypotheses: tuple[np.ndarray, ...]
) -> tuple[np.ndarray, ...]:
    """The part of each hypothesis that is uncorrelated with those of the terms that contain it."""
    encoder, count = estimate.builder.encoder, len(estimate.builder.spec.center)
    terms = [set(t) for t in encoder.formula.fixed if t and format_term(t) in encoder.fixed_terms]
    covariance = estimate.posterior.inverse.dense[:count, :count]

    def decorrelate_hypothesis(term: set[str], hypothesis: np.ndarray) -> np.ndarray:
        containing = [rows for other, rows in zip(terms, hypotheses, strict=True) if term < other]
        if not containing:
            return hypothesis
        rows = np.vstack(containing)
        rows = compute_whitening_matrix(rows @ covariance @ rows.T) @ rows
        return hypothesis - hypothesis @ covariance @ rows.T @ rows

    return tuple(map(decorrelate_hypothesis, terms, hypotheses))


def compute_term_edf(estimate: Estimate) -> np.ndarray:
    """The effective degrees of freedom of each smooth component."""
    return build_inference(estimate).compute_smooth_edf()
