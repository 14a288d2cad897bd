"""The compiled functions behind a `Fit`, with NumPy arrays on both sides."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from jax import Array
from jax.tree_util import Partial, register_dataclass

from jaxsmooth.core.design.blocks import Block
from jaxsmooth.core.design.design_matrix import UNCHUNKED_ROWS, Coefficients, DesignMatrix, Gram
from jaxsmooth.core.design.observations import Observations
from jaxsmooth.core.estimation.driver import (
    build_gaussian_equivalent,
    compute_precision_correction,
    fit_working_model,
)
from jaxsmooth.core.estimation.search import SearchOptions
from jaxsmooth.core.estimation.solver import SearchInputs, WorkingSolution
from jaxsmooth.core.estimation.working_problem import add_offset
from jaxsmooth.core.factorizations.dense import (
    build_dense_factorization,
    condition_on_fixed_effects,
)
from jaxsmooth.core.families.base import Family, QuadraticLoss
from jaxsmooth.core.inference.covariance import compute_posterior
from jaxsmooth.core.model.decorrelation import decorrelate
from jaxsmooth.core.model.working_model import WorkingModel
from jaxsmooth.core.numerics.pytrees import AnyArray, static
from jaxsmooth.fitting.progress import show_progress
from jaxsmooth.fitting.response import Response
from jaxsmooth.fitting.shape_buckets import (
    PENALTY_BUCKETS,
    ModelShape,
    choose_row_bucket,
    run_in_bucket,
)
from jaxsmooth.runtime.compilation import compile_function
from jaxsmooth.runtime.effort import is_repeated
from jaxsmooth.runtime.padding import get_padded_size, pad_rows


@register_dataclass
@dataclass(frozen=True)
class Estimator:
    family: Family
    options: SearchOptions = static()

    def fit(self, model: WorkingModel, rows: Observations, inputs: SearchInputs) -> WorkingSolution:
        return fit_working_model(self.family, model, rows, inputs, self.options)

    def compute_precision_correction(
        self, model: WorkingModel, rows: Observations, solution: WorkingSolution
    ) -> Gram | None:
        """The last argument of `compute_posterior`, for a fit to `rows`."""
        return compute_precision_correction(self.family, model, rows, solution, self.options)


def pad_design(design: DesignMatrix) -> DesignMatrix:
    """The design on `get_padded_size(n)` rows. The new rows copy the first, and need count 0."""
    size = get_padded_size(design.n)
    return design.map_rows(lambda values: pad_rows(values, size, values[0]), size)


def _fit(
    estimator: Estimator, model: WorkingModel, response: Response, inputs: SearchInputs
) -> tuple[WorkingSolution, Array]:
    model = replace(model, design=model.design.cache_interval_indices())
    solution = estimator.fit(model, response.to_observations(), inputs)
    return solution, add_offset(model, model.design.matvec(solution.coefs))


_fit_compiled = compile_function(_fit)
_fit_in_bucket = run_in_bucket(_fit_compiled, PENALTY_BUCKETS)
# With additive errors, one penalty has a faster factorization.
_fit_additive_in_bucket = run_in_bucket(_fit_compiled, (1, *PENALTY_BUCKETS))
_fit_optimized = compile_function(_fit, max_fast_compile_rows=0)
_rmatvec: Callable = compile_function(DesignMatrix.rmatvec)
_matvec: Callable = compile_function(DesignMatrix.matvec)
_compute_quadratic_forms: Callable = compile_function(DesignMatrix.compute_quadratic_forms)
decorrelate_fit = compile_function(decorrelate)
linearize_fit = run_in_bucket(compile_function(build_gaussian_equivalent), PENALTY_BUCKETS)
compute_fit_correction = run_in_bucket(compile_function(Estimator.compute_precision_correction))
compute_fit_posterior = run_in_bucket(compile_function(compute_posterior), PENALTY_BUCKETS)


def run_fit(
    estimator: Estimator, model: WorkingModel, response: Response, inputs: SearchInputs
) -> tuple[WorkingSolution, Array]:
    """The fit, and its linear predictor on padded rows."""
    family, shape = estimator.family, ModelShape.from_model(model)
    fit = _fit_additive_in_bucket if family.has_additive_errors else _fit_in_bucket
    if is_repeated((family.name, model.random, shape), shape.rows):
        fit = _fit_optimized
    with show_progress(model):
        return fit(estimator, model, response, inputs)


def compute_linear_predictor(design: DesignMatrix, coefs: Coefficients) -> np.ndarray:
    """Cθ. NumPy computes it for a few rows, which would not repay a compilation."""
    if design.n <= UNCHUNKED_ROWS:
        return design.multiply(*coefs)
    return _matvec(pad_design(design), coefs)[: design.n]


def compute_row_variances(design: DesignMatrix, inverse: Gram) -> np.ndarray:
    """c'A⁻¹c for each row."""
    if design.groups is None and design.n <= UNCHUNKED_ROWS:
        columns = design.to_matrix()
        return np.einsum("ij,ij->i", columns @ inverse.dense, columns)
    return _compute_quadratic_forms(pad_design(design), inverse)[: design.n]


def compute_column_means(block: Block, n: int) -> np.ndarray:
    if n <= UNCHUNKED_ROWS:
        cell, values = block.get_sparse_rows()
        return np.bincount(block.get_column_indices(cell).ravel(), values.ravel(), block.size) / n
    design = pad_design(DesignMatrix((block,), (None,), None, n))
    return _rmatvec(design, pad_rows(np.broadcast_to(1 / n, n), design.n)).dense


@compile_function
def compute_row_deviances(
    family: Family, rows: Observations, eta: AnyArray, dispersion: AnyArray
) -> Array:
    loss = family.compute_weighted_loss(rows, eta, dispersion)
    return family.compute_deviances(QuadraticLoss(loss, 0 * loss, 0 * loss), rows, dispersion)


@compile_function
def _apply(function: Partial, values: AnyArray) -> Array:
    return function(values)


def apply_elementwise(function: Callable[[Array], Array], values: np.ndarray) -> np.ndarray:
    """A JAX function of each value."""
    flat = np.ravel(values).astype(float, copy=False)
    results = _apply(Partial(function), pad_rows(flat, choose_row_bucket(len(flat))))
    return np.array(results[: len(flat)]).reshape(np.shape(values))


@run_in_bucket
@compile_function
def compute_conditional_inverse(
    model: WorkingModel, linearized: Observations, solution: WorkingSolution
) -> Gram:
    """A⁻¹ for the random effects, given the other coefficients."""
    factor, _ = build_dense_factorization(model, linearized)
    conditional = factor.with_gram(condition_on_fixed_effects(model, factor.products.gram))
    return conditional.compute_inverse(solution.selected.params)
