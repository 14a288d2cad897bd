"""Predictions, partial effects and derivatives of a fit at new rows, and their intervals."""

from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from jaxsmooth.analysis import quantiles
from jaxsmooth.analysis.dispersion import predict_variance_ratios
from jaxsmooth.analysis.small_sample import build_inference, get_conditional_fit
from jaxsmooth.batch.intervals import check_level
from jaxsmooth.batch.sizes import check_result_size
from jaxsmooth.core.design.blocks import DenseBlock
from jaxsmooth.core.design.design_matrix import DesignMatrix
from jaxsmooth.core.inference.rows import RowTargets
from jaxsmooth.core.inference.sensitivity import ConditionalFit
from jaxsmooth.core.model.builder import build_unexplained_effects
from jaxsmooth.core.numerics.distributions import compute_t_quantile
from jaxsmooth.core.numerics.validation import check_choice
from jaxsmooth.data.columns import Data, align_column, check_concrete, read_columns
from jaxsmooth.data.dtype_conversion import as_numbers
from jaxsmooth.data.label_checks import check_random_columns, warn_if_no_group_matches
from jaxsmooth.data.model_frame import ModelFrame
from jaxsmooth.fitting.compiled_functions import compute_linear_predictor, compute_row_variances
from jaxsmooth.fitting.estimate import Estimate
from jaxsmooth.fitting.protocols import LinearMap
from jaxsmooth.fitting.shape_buckets import ModelShape, resize

INTERVAL_KINDS = ("confidence", "prediction", "simultaneous")
SCALES = ("response", "link")


@dataclass(frozen=True)
class PredictionTarget:
    """The function of the coefficients to evaluate; see `Fit.interval`."""

    deriv: int = 0
    scale: str = "response"
    random: bool = True
    term: str | None = None
    wrt: str | None = None

    def __post_init__(self) -> None:
        check_choice("scale", self.scale, SCALES)
        if not isinstance(self.deriv, Integral) or not 0 <= self.deriv <= 3:
            raise ValueError(f"deriv must be 0, 1, 2 or 3; got {self.deriv!r}")

    @property
    def is_full_predictor(self) -> bool:
        return self.deriv == 0 and self.term is None

    @property
    def is_on_response_scale(self) -> bool:
        return self.is_full_predictor and self.scale == "response"


class PredictionDesign(NamedTuple):
    """The target is design·coefficients + offset. `offset` is NaN at rows with missing values."""

    frame: ModelFrame
    design: DesignMatrix
    offset: np.ndarray

    def evaluate(self, estimate: Estimate) -> np.ndarray:
        return _HostTargets(self.design).compute_means(estimate.solution.coefs) + self.offset


class _HostTargets(RowTargets):
    """On NumPy arrays."""

    multiply = staticmethod(compute_linear_predictor)
    compute_quadratic_forms = staticmethod(compute_row_variances)


def predict(estimate: Estimate, new: Data | None, scale: str, random: bool) -> np.ndarray:
    target = PredictionTarget(scale=scale, random=random)
    eta = build_prediction_design(estimate, new, target).evaluate(estimate)
    return estimate.inverse_link(eta) if target.is_on_response_scale else eta


def build_prediction_design(
    estimate: Estimate, new: Data | None, target: PredictionTarget
) -> PredictionDesign:
    builder, encoder = estimate.builder, estimate.builder.encoder
    new = _get_fitted_columns(builder.table) if new is None else new
    if target.term is not None:
        new = _complete_term_data(estimate, new, target.term)
    if random := target.random and target.term is None:
        check_random_columns(encoder, new)
    frame = encoder.encode(new, random=random)
    warn_if_no_group_matches(encoder, frame)
    design = builder.build_design(frame)
    if target.deriv:
        design = _differentiate_design(estimate, frame, design, target)
    if target.term is not None:
        design = _restrict_to_term(estimate, design, target.term)
    has_offset = target.is_full_predictor and frame.offset is not None
    offset = np.asarray(frame.offset) if has_offset else np.zeros(frame.n)
    if frame.missing is not None:
        offset = np.where(frame.missing, np.nan, offset)
    return PredictionDesign(frame, design, offset)


def _get_fitted_columns(frame: ModelFrame) -> pd.DataFrame:
    """Return `frame.frame` without copying. The result must not be modified."""
    return pd.DataFrame(frame.columns.series, index=frame.columns.index, copy=False)


def build_linear_map(estimate: Estimate, new: Data, target: PredictionTarget) -> LinearMap:
    frame, design, offset = build_prediction_design(estimate, new, target)
    fixed_block_count = 1 + len(estimate.builder.spec.margins)
    matrix = DesignMatrix(
        design.blocks[:fixed_block_count], design.bases[:fixed_block_count], None, frame.n
    ).to_matrix()
    effects = None if design.groups is None else build_sparse_matrix(design, fixed_block_count)
    inverse_link: Any = estimate.inverse_link if target.is_on_response_scale else np.asarray
    return LinearMap(matrix, effects, offset, inverse_link, frame.index)


def build_sparse_matrix(design: DesignMatrix, first_block: int = 0) -> Any:
    """Return the blocks from `first_block` on, and then the groups, as a SciPy CSR array."""
    from scipy import sparse

    assert design.groups is not None
    parts = []
    blocks, bases = (*design.blocks, design.groups), (*design.bases, None)
    for block, basis in list(zip(blocks, bases, strict=True))[first_block:]:
        cell, values = block.get_sparse_rows()
        row_offsets = block.width * np.arange(design.n + 1)
        indices = block.get_column_indices(cell).ravel()
        part = sparse.csr_array((values.ravel(), indices, row_offsets), (design.n, block.size))
        parts.append(part if basis is None else sparse.csr_array(part @ basis))
    return sparse.hstack(parts, format="csr")


def compute_interval(
    estimate: Estimate,
    new: Data | None,
    kind: str,
    level: float,
    target: PredictionTarget,
    weights: str | ArrayLike | pd.Series,
) -> pd.DataFrame:
    check_choice("kind", kind, INTERVAL_KINDS)
    check_level(level)
    if kind == "prediction" and not target.is_on_response_scale:
        raise ValueError('kind="prediction" requires deriv=0, term=None and scale="response"')
    spec, frame = estimate.builder.spec, None
    if new is None and kind != "prediction" and target.is_full_predictor:
        design, index = DesignMatrix.from_matrix(spec.to_coef), pd.Index(spec.coef_names)
        center = spec.to_coef @ estimate.parameters
        target = replace(target, scale="link")
    else:
        prediction = build_prediction_design(estimate, new, target)
        design, index = prediction.design, prediction.frame.index
        center = prediction.evaluate(estimate)
        frame = prediction.frame if target.is_full_predictor else None
    precision = _read_weights(estimate, new, weights, index)
    if kind == "prediction":
        precision = precision / predict_variance_ratios(estimate, new)
        center = np.where(np.isnan(precision), np.nan, center)
    precision = np.where(np.isnan(precision), 1.0, precision)
    noise_variance: ArrayLike = 0.0
    if kind == "prediction" and estimate.family.has_additive_errors:
        noise_variance = estimate.sigma**2 / (float(estimate.solution.scale) * precision)
    compute_moments = partial(_compute_moments, estimate, design, frame, noise_variance)
    se = np.sqrt(compute_moments(get_conditional_fit(estimate))[1]) + 0 * center

    if kind == "prediction" and not estimate.family.has_additive_errors:
        columns = quantiles.simulate_prediction_interval(estimate, center, se, level, precision)
    else:
        multiplier = _compute_multiplier(
            estimate, design, compute_moments, np.isfinite(center), kind, level
        )
        columns = center, se, center - multiplier * se, center + multiplier * se
        if target.is_on_response_scale and not estimate.family.has_additive_errors:
            columns = quantiles.transform_to_response_scale(estimate.inverse_link, *columns)
    return pd.DataFrame(
        dict(zip(["estimate", "se", "lower", "upper"], columns, strict=True)), index
    )


def _read_weights(
    estimate: Estimate, new: Data | None, weights: Any, index: pd.Index
) -> np.ndarray:
    """Return a scalar weight, or one for each row of `index`, with NaN for missing values."""
    check_concrete("weights", weights)
    if isinstance(weights, str):
        data = _get_fitted_columns(estimate.builder.table) if new is None else new
        weights = read_columns(data, [weights]).series[weights]
    elif new is None and isinstance(weights, pd.Series) and len(weights) > len(index):
        weights = weights[weights.index.isin(index)]  # without the rows that the fit dropped
    if pd.api.types.is_list_like(weights):
        column = align_column("weights", weights, index)
        precision, is_present = np.full(len(index), np.nan), column.notna().to_numpy()
        precision[is_present] = as_numbers("weights", column[is_present])[0]
    else:
        precision = np.asarray(weights, float)
    if (precision <= 0).any() or np.isnan(precision).all():
        raise ValueError("weights must be positive: a number, or one for each new row")
    return precision


def compute_half_widths(
    estimate: Estimate, rows: np.ndarray, kind: str, level: float
) -> np.ndarray:
    """Return the half-widths (m,) of the intervals for `rows @ estimate.parameters`."""
    design = DesignMatrix.from_matrix(rows)
    compute_moments = partial(_compute_moments, estimate, design, None, 0.0)
    se = np.sqrt(compute_moments(get_conditional_fit(estimate))[1])
    return se * _compute_multiplier(estimate, design, compute_moments, np.isfinite(se), kind, level)


def _compute_multiplier(
    estimate: Estimate,
    design: DesignMatrix,
    compute_moments: partial,
    is_valid: np.ndarray,
    kind: str,
    level: float,
) -> np.ndarray:
    """Return the ratio of each row's interval half-width to its standard error."""
    has_group_effects = design.groups is not None
    df, factor = build_inference(estimate).compute_correction(compute_moments, has_group_effects)
    if kind != "simultaneous":
        return factor * compute_t_quantile(df, level)
    min_df = np.broadcast_to(df, is_valid.shape)[is_valid].min(initial=np.inf)
    max_errors = quantiles.simulate_max_errors(
        *_build_band_inputs(estimate, design, is_valid), min_df
    )
    return quantiles.compute_simultaneous_quantile(max_errors, min_df, level)


def _compute_moments(
    estimate: Estimate,
    design: DesignMatrix,
    frame: ModelFrame | None,
    noise_variance: ArrayLike,
    conditional: ConditionalFit,
) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's mean and variance, with that of the unseen groups in `frame`."""
    if design.groups is not None:
        conditional = resize(conditional, ModelShape.from_model(estimate.model))
    structures = tuple(term.structure for term in estimate.builder.random.terms)
    randoms = () if frame is None else frame.randoms
    unexplained = build_unexplained_effects(estimate.builder.column_spec, randoms)
    return _HostTargets(design, unexplained, structures, noise_variance).compute_moments(
        conditional
    )


def _build_band_inputs(
    estimate: Estimate, design: DesignMatrix, is_valid: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the valid rows of `design` as a matrix, and the coefficients' covariance."""
    if design.groups is not None:
        raise ValueError(
            "A simultaneous band requires the population's curve or a single term: "
            "pass random=False or term="
        )
    check_result_size(
        "The band's rows", 8.0 * design.n * sum(design.sizes), 4, "Use a grid of rows."
    )
    return design.to_matrix()[is_valid], estimate.covariance


def get_term_columns(estimate: Estimate, label: str) -> np.ndarray:
    """Return the mask of `estimate.parameters` for the smooth or `by` level named `label`."""
    spec, smooths = estimate.builder.spec, estimate.builder.encoder.formula.smooths
    labels = [term.label for term in smooths] + [component.label for component in spec.components]
    check_choice("term", label, dict.fromkeys(labels))
    mask = np.zeros(spec.size, bool)
    for component in spec.components:
        is_selected = label in (component.label, smooths[component.term].label)
        mask[component.start : component.stop] = is_selected
    return mask


def _restrict_to_term(estimate: Estimate, design: DesignMatrix, label: str) -> DesignMatrix:
    block_masks = np.split(get_term_columns(estimate, label), np.cumsum(design.sizes)[:-1])
    bases = tuple(
        np.diag(1.0 * mask) if basis is None else basis * mask
        for basis, mask in zip(design.bases, block_masks, strict=True)
    )
    return replace(design, bases=bases)


def _complete_term_data(estimate: Estimate, new: Data, label: str) -> pd.DataFrame:
    """Return the term's columns of `new`, with the other columns filled from one fitted row."""
    builder, formula = estimate.builder, estimate.builder.encoder.formula
    first_column = get_term_columns(estimate, label).argmax()
    component = next(
        component
        for component in builder.spec.components
        if component.start <= first_column < component.stop
    )
    term, data = formula.smooths[component.term], builder.table.smooths[component.term]
    column_names, row = formula.get_columns(term.variables), 0
    if component.level is not None and label == component.label:
        row = int(np.argmax(data.by_codes == component.level))
    elif term.by is not None:
        column_names = formula.get_columns([*term.variables, term.by])
    term_columns = read_columns(new, column_names)
    template = _get_fitted_columns(builder.table).iloc[np.full(len(term_columns.index), row)]
    template = template.set_axis(term_columns.index)
    return template.assign(**{name: column.array for name, column in term_columns.series.items()})


def _differentiate_design(
    estimate: Estimate, frame: ModelFrame, design: DesignMatrix, target: PredictionTarget
) -> DesignMatrix:
    """Return the partial derivative of `design` with respect to one smoothed variable."""
    builder, smooths = estimate.builder, estimate.builder.encoder.formula.smooths
    term_mask = (
        np.ones(builder.spec.size, bool)
        if target.term is None
        else get_term_columns(estimate, target.term)
    )
    variables = {
        v: None
        for component in builder.spec.components
        if term_mask[component.start]
        for v in smooths[component.term].variables
    }
    if target.wrt is None and len(variables) != 1:
        raise ValueError(
            f"Specify the variable of differentiation with wrt= or term=; "
            f"the smoothed variables are {list(variables)}"
        )
    wrt = next(iter(variables)) if target.wrt is None else target.wrt
    check_choice("wrt", wrt, variables)

    blocks = [
        block.map_rows(np.zeros_like) if isinstance(block, DenseBlock) else block
        for block in design.blocks
    ]
    bases = list(design.bases)
    for i, term in enumerate(smooths):
        if wrt in term.variables:
            blocks[i + 1] = builder.spec.build_block(
                frame, i, term.variables.index(wrt), target.deriv
            )
        else:
            bases[i + 1] = 0 * builder.spec.local_bases[i]
    if target.term is None:
        _check_only_smoothed(estimate, wrt, frame)
    return DesignMatrix(
        tuple(blocks[: len(smooths) + 1]), tuple(bases[: len(smooths) + 1]), None, frame.n
    )


def _check_only_smoothed(estimate: Estimate, wrt: str, frame: ModelFrame) -> None:
    formula = estimate.builder.encoder.formula
    other_labels = [label for term in formula.fixed for label in term] + list(formula.offsets)
    for term in formula.smooths:
        other_labels += [label for label in (*term.variables, term.by) if label not in (None, wrt)]  # type: ignore[misc]
    for effect in formula.randoms if frame.randoms else ():
        other_labels += [label for term in effect.terms for label in term]
    if set(formula.get_columns(other_labels)) & set(formula.get_columns([wrt])):
        raise ValueError(
            f"{wrt!r} enters the model outside its smooths too. Pass term= for the derivative of "
            "one smooth, or random=False if it is a random slope."
        )
