"""The design at new rows, and draws of the predictions from the coefficients' posterior."""

from typing import Any

import numpy as np
import pandas as pd

from jaxsmooth.analysis import prediction
from jaxsmooth.analysis.sandwich import compute_covariance_root
from jaxsmooth.batch.random import make_key_data
from jaxsmooth.batch.sizes import check_count, check_result_size, iterate_blocks
from jaxsmooth.core.model.builder import build_unexplained_effects
from jaxsmooth.data.columns import Data
from jaxsmooth.data.label_checks import find_absent_random_columns
from jaxsmooth.data.levels import cross_factors
from jaxsmooth.data.model_frame import ModelFrame
from jaxsmooth.data.variables import Variables
from jaxsmooth.fitting.columns.random_effects import RandomEffectTerm
from jaxsmooth.fitting.estimate import Estimate

MAX_GIGABYTES = 4


def build_design_matrix(estimate: Estimate, new: Data | None) -> pd.DataFrame:
    """The columns that `coef` multiplies. Rows with a missing value are NaN."""
    spec, target = estimate.builder.spec, prediction.PredictionTarget(random=False)
    frame, design, offset = prediction.build_prediction_design(estimate, new, target)
    size = 8.0 * frame.n * len(spec.coef_names)
    check_result_size("The design matrix", size, MAX_GIGABYTES, "Pass fewer rows at a time.")
    # The parametric columns are copied, so that indicators stay exact.
    count = frame.fixed.shape[1]
    remainder = design.to_matrix()[:, count:] - frame.fixed @ spec.to_coef[:count, count:]
    matrix = remainder @ spec.compute_from_coef()[count:] + 0 * offset[:, None]
    matrix[:, :count] += frame.fixed
    return pd.DataFrame(matrix, frame.index, spec.coef_names, copy=False)


def sample_posterior(
    estimate: Estimate, new: Data | None, draws: int, seed: int, scale: str, random: bool | None
) -> np.ndarray:
    """Draws (draws, m) of the predictions at `new`, at the fitted λ and variances."""
    count, generator = check_count("draws", draws), np.random.default_rng(make_key_data(seed))
    builder = estimate.builder
    if random is None:
        random = new is None or not find_absent_random_columns(builder.encoder, new)
    target = prediction.PredictionTarget(scale=scale, random=random)
    rows, size = prediction.build_prediction_design(estimate, new, target), builder.spec.size
    result_size = 8.0 * count * (rows.frame.n + size)
    check_result_size("The draws", result_size, MAX_GIGABYTES, "Use fewer draws or rows.")
    errors = compute_covariance_root(estimate.covariance) @ generator.standard_normal((size, count))
    eta = builder.spec.build_design(rows.frame).multiply(errors)
    if rows.design.groups is not None:
        eta += _sample_effect_errors(estimate, rows, errors, generator)
        eta += _sample_unseen_effects(estimate, rows.frame, count, generator)
    eta = eta.T + rows.evaluate(estimate)
    return estimate.inverse_link(eta) if target.is_on_response_scale else eta


def _sample_effect_errors(
    estimate: Estimate,
    rows: prediction.PredictionDesign,
    errors: np.ndarray,
    generator: np.random.Generator,
) -> np.ndarray:
    """The random effects' part of each row's error, (m, draws), given the other `errors`.

    With effects Λv, the conditional precision of v is M = Λ'Z'WZΛ + I. Solving M against a
    perturbed right-hand side gives a draw, with no factor of M's inverse.
    """
    from scipy import sparse
    from scipy.sparse.linalg import splu

    size, factor = len(errors), _build_effect_factor(estimate)
    columns = prediction.build_sparse_matrix(estimate.independent_problem[0])
    columns = sparse.diags_array(np.sqrt(estimate.innovation_weights)) @ columns
    effects = columns[:, size:] @ factor
    cross_products = effects.T @ columns[:, :size]
    precision = sparse.csc_array(effects.T @ effects + sparse.eye_array(factor.shape[1]))
    solver = splu(precision, "MMD_AT_PLUS_A", diag_pivot_thresh=0)
    targets = prediction.build_sparse_matrix(rows.design)[:, size:] @ factor
    parts, root_scale = [], np.sqrt(estimate.solution.scale)
    for part in iterate_blocks(errors.shape[1], sum(effects.shape)):
        block = errors[:, part]
        row_noise, prior_noise = (
            generator.standard_normal((length, block.shape[1])) for length in effects.shape
        )
        noise = root_scale * (effects.T @ row_noise + prior_noise)
        parts.append(targets @ solver.solve(noise - cross_products @ block))
    return np.hstack(parts)


def _build_effect_factor(estimate: Estimate) -> Any:
    """Λ of the ordinary random terms' working columns and then of the groups'; sparse."""
    from scipy import sparse

    random, entries = estimate.builder.random, estimate.factor_entries

    def build_factor(term: RandomEffectTerm) -> np.ndarray:
        return np.linalg.solve(term.whitening, term.structure.build_factor(entries))

    parts = [sparse.kron(sparse.eye_array(t.rank), build_factor(t)) for t in random.ordinary]
    group_factors = [build_factor(term) for term in random.blocked]
    group_factor = sparse.block_diag(group_factors or [np.zeros((1, 1))])
    parts.append(sparse.kron(sparse.eye_array(random.group_count), group_factor))
    return sparse.csr_array(sparse.block_diag(parts))


def _sample_unseen_effects(
    estimate: Estimate, frame: ModelFrame, count: int, generator: np.random.Generator
) -> np.ndarray:
    """The effects that the data say nothing about, (m, count). Rows of one level share a draw."""
    builder, total = estimate.builder, np.zeros((frame.n, count))
    formula, is_complete = builder.encoder.formula, np.ones(frame.n, bool)
    if frame.missing is not None:
        is_complete = ~frame.missing
    unexplained = build_unexplained_effects(builder.column_spec, frame.randoms)
    for term, effect, values in zip(
        formula.randoms, builder.random.terms, unexplained, strict=True
    ):
        if not values[is_complete].any():
            continue
        variables = Variables(
            formula.variables, frame.columns.take(is_complete), builder.encoder.state
        )
        codes = cross_factors([variables.evaluate_factor(label) for label in term.factors])[0]
        for loadings in (values @ effect.structure.build_factor(estimate.factor_entries)).T:
            noise = generator.standard_normal((codes.max() + 1, count))
            total[is_complete] += loadings[is_complete, None] * noise[codes]
    return np.sqrt(estimate.solution.scale) * total
