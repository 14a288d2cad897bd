"""Pad a small model to one of a few shapes, so that its programs serve other formulas too.

No padding changes a result. A padded row has count 0, and a padded group has no rows. A padded
column is 0 and has the constant penalty 1, so it adds 0 to every log-determinant and to the edf. A
padded penalty is 0, and its λ is not searched.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from typing import Any, NamedTuple, ParamSpec, TypeVar

import jax
import numpy as np

from jaxsmooth.core.design.blocks import IndicatorBlock, ProductBlock
from jaxsmooth.core.design.design_matrix import Coefficients, DesignMatrix, Gram
from jaxsmooth.core.design.observations import Observations
from jaxsmooth.core.estimation.log_sigma import DispersionSolution
from jaxsmooth.core.estimation.search_space import FixedParameters, SelectedParameters
from jaxsmooth.core.estimation.solver import SearchInputs
from jaxsmooth.core.factorizations import pooled
from jaxsmooth.core.inference.covariance import Posterior
from jaxsmooth.core.model.penalties import DiagonalPenalty
from jaxsmooth.core.model.working_model import WorkingModel
from jaxsmooth.fitting.response import Response
from jaxsmooth.runtime.padding import get_padded_size

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

ROW_BUCKETS = (512, 1024, 2048, 4096, 8192, 16_384)
COLUMN_BUCKETS = (32, 40, 48, 64, 96, 128)
MAX_WIDE_PADDING_ROWS = 2048  # more rows also get narrower buckets
PENALTY_BUCKETS = (4, 12)
NULLITY_BUCKETS = (8, 16, 32, 64)
GROUP_BUCKETS = (128,)


class ModelShape(NamedTuple):
    rows: int
    columns: int
    nullity: int
    groups: int
    penalties: int  # 0 with groups, whose parameters follow the penalties at static indices
    padded_penalties: int | None = None  # how many are padding, if that may vary within the bucket

    @classmethod
    def from_model(cls, model: WorkingModel) -> "ModelShape":
        groups = model.design.groups
        group_count = 0 if groups is None else groups.cell_count
        column_count, nullity = model.null_selector.shape
        penalty_count = 0 if group_count else model.penalty_count
        return cls(model.design.n, column_count, nullity, group_count, penalty_count)


def choose_row_bucket(row_count: int) -> int:
    return _round_up(get_padded_size(row_count), ROW_BUCKETS)


def _round_up(size: int, buckets: tuple[int, ...]) -> int:
    return next((bucket for bucket in buckets if bucket >= size), size)


def choose_bucket(model: WorkingModel, penalty_buckets: tuple[int, ...] = ()) -> ModelShape:
    """The shape to pad `model` to. A large model keeps its shape, as padding would cost time."""
    shape = ModelShape.from_model(model)
    if shape.rows > ROW_BUCKETS[-1] or shape.columns > COLUMN_BUCKETS[-1] or model.design.sparsity:
        return shape
    column_buckets: tuple[int, ...] = COLUMN_BUCKETS
    if shape.rows > MAX_WIDE_PADDING_ROWS:
        column_buckets = (pooled.MAX_COLUMNS, 16, *column_buckets)
    elif shape.groups:
        column_buckets = (pooled.MAX_COLUMNS, *column_buckets)
    penalty_count = shape.penalties and _round_up(shape.penalties, penalty_buckets)
    return ModelShape(
        _round_up(shape.rows, ROW_BUCKETS),
        _round_up(shape.columns, column_buckets),
        _round_up(shape.nullity, NULLITY_BUCKETS),
        shape.groups and _round_up(shape.groups, GROUP_BUCKETS),
        penalty_count,
        penalty_count - shape.penalties if penalty_buckets and penalty_count > 1 else None,
    )


def run_in_bucket(
    function: Callable[Arguments, Result], penalty_buckets: tuple[int, ...] = ()
) -> Callable[Arguments, Result]:
    """Wrap `function`, one of whose positional arguments is a model, so that it runs padded.

    Outputs are trimmed by `resize`, so a bare array of rows keeps its padding. With
    `penalty_buckets`, parameters must be passed in `SelectedParameters` or `SearchInputs`.
    """

    @wraps(function)
    def call_padded(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        model = next(value for value in arguments if isinstance(value, WorkingModel))
        shape, bucket = ModelShape.from_model(model), choose_bucket(model, penalty_buckets)
        if bucket == shape:
            return function(*arguments, **keywords)
        return resize(function(*resize(arguments, bucket), **keywords), shape)

    return call_padded


def resize(tree: Any, shape: ModelShape) -> Any:
    """Pad or trim the NumPy arrays of each node of `tree` whose type is in `_RESIZERS`."""
    return jax.tree.map(
        lambda node: _RESIZERS[type(node)](node, shape) if type(node) in _RESIZERS else node,
        tree,
        is_leaf=lambda node: type(node) in _RESIZERS,
    )


def _resize_array(values: Any, *sizes: int | None, fill: Any = 0) -> Any:
    """Pad or trim the leading axes of `values` to `sizes`; None keeps an axis unchanged."""
    if values is None:
        return None
    leading = [old if new is None else new for old, new in zip(values.shape, sizes, strict=False)]
    shape = (*leading, *values.shape[len(sizes) :])
    if shape == values.shape:
        return values
    resized = np.full(shape, fill, values.dtype)
    common = tuple(map(slice, map(min, shape, values.shape)))
    resized[common] = values[common]
    return resized


def _resize_rows(values: Any, row_count: int) -> Any:
    """New rows copy the first, so that every function of a row stays finite."""
    return None if values is None else _resize_array(values, row_count, fill=values[0])


def _pad_model(model: WorkingModel, shape: ModelShape) -> WorkingModel:
    if shape == ModelShape.from_model(model):
        return model
    rows, columns, nullity, group_count = shape[:4]
    penalty_count = shape.penalties or None
    groups, penalty, to_coef = model.design.groups, model.penalty, model.reparameterization.to_coef
    matrix = _resize_array(model.design.to_matrix(), None, columns)
    if groups is not None:
        assert isinstance(groups, ProductBlock) and isinstance(groups.outer, IndicatorBlock)
        groups = replace(groups, outer=IndicatorBlock(groups.outer.codes, group_count))
    assert isinstance(penalty, DiagonalPenalty)
    model = replace(
        model,
        design=DesignMatrix.from_matrix(matrix, groups),
        penalty=DiagonalPenalty(
            _resize_array(penalty.diagonals, penalty_count, columns),
            _resize_array(penalty.identity_mask, columns, fill=1),
        ),
        constraints=_resize_array(model.constraints, columns, columns),
        log_lam_range=_resize_array(model.log_lam_range, penalty_count),
        null_selector=_resize_array(model.null_selector, columns, nullity),
        fixed_effect_functionals=_resize_array(model.fixed_effect_functionals, columns, nullity),
        reparameterization=model.reparameterization._replace(
            to_coef=_resize_array(to_coef, max(len(to_coef), columns), columns)
        ),
    )
    return model.map_rows(lambda values: _resize_rows(values, rows), rows)


def _resize_observations(rows: Any, shape: ModelShape) -> Any:
    return rows._replace(
        y=_resize_rows(rows.y, shape.rows),
        weights=_resize_rows(rows.weights, shape.rows),
        counts=_resize_array(rows.counts, shape.rows),
    )


def _resize_coefficients(coefs: Coefficients, shape: ModelShape) -> Coefficients:
    return Coefficients(
        _resize_array(coefs.dense, shape.columns), _resize_array(coefs.groups, shape.groups)
    )


def _resize_gram(gram: Gram, shape: ModelShape) -> Gram:
    if gram.factored is not None:  # a model with a sparsity is never padded
        return gram
    return Gram(
        _resize_array(gram.dense, shape.columns, shape.columns),
        _resize_array(gram.cross, shape.groups, None, shape.columns),
        _resize_array(gram.groups, shape.groups),
    )


def _resize_posterior(posterior: Posterior, shape: ModelShape) -> Posterior:
    gram = _resize_array(posterior.gram, shape.columns, shape.columns)
    return Posterior(gram, _resize_gram(posterior.inverse, shape))


def _resize_search_inputs(inputs: SearchInputs, shape: ModelShape) -> SearchInputs:
    # With few groups, summing them by class saves less than another program costs.
    codes = inputs.group_class_codes if shape.groups > GROUP_BUCKETS[-1] else None
    fixed = inputs.fixed
    if shape.padded_penalties is not None:
        is_padding = np.arange(shape.penalties)[::-1] < shape.padded_penalties
        fixed = FixedParameters(_resize_array(fixed.log_lam, shape.penalties), None, is_padding)
    return SearchInputs(fixed, resize(inputs.warm_start, shape), codes)


def _resize_selected_parameters(
    selected: SelectedParameters, shape: ModelShape
) -> SelectedParameters:
    vectors, is_on_boundary = selected[:3], selected.is_on_boundary
    resized = [_resize_array(vector, shape.penalties or None) for vector in vectors]
    return SelectedParameters._make([*resized, is_on_boundary])


def _resize_log_sigma(solution: DispersionSolution, shape: ModelShape) -> DispersionSolution:
    """A formula for log σ is padded in its rows only."""
    if not solution.shares_mean_columns:
        return solution
    return DispersionSolution(*resize(tuple(solution), shape))


_RESIZERS: dict[type, Callable[[Any, ModelShape], Any]] = {
    WorkingModel: _pad_model,
    Observations: _resize_observations,
    Response: _resize_observations,
    Coefficients: _resize_coefficients,
    DispersionSolution: _resize_log_sigma,
    Gram: _resize_gram,
    Posterior: _resize_posterior,
    SearchInputs: _resize_search_inputs,
    SelectedParameters: _resize_selected_parameters,
}
