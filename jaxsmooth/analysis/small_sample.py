"""The `FitInference` of a formula's fit, in NumPy. A mixed model needs one compiled program."""

from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from jax import Array

from jaxsmooth.analysis import criterion
from jaxsmooth.analysis.term_layout import build_term_layout
from jaxsmooth.core.design.design_matrix import Coefficients
from jaxsmooth.core.design.observations import Observations
from jaxsmooth.core.factorizations.diagonal import build_posterior_factorization
from jaxsmooth.core.inference.fit_inference import FitInference, compute_target_moments
from jaxsmooth.core.inference.inverses import DenseInverse
from jaxsmooth.core.inference.sensitivity import ConditionalFit, Sensitivity, evaluate_points
from jaxsmooth.core.inference.variance_coordinates import VarianceCoordinates
from jaxsmooth.core.model.working_model import WorkingModel
from jaxsmooth.core.numerics.namespaces import map_leading_axis
from jaxsmooth.core.numerics.pytrees import AnyArray
from jaxsmooth.fitting.compiled_functions import Estimator
from jaxsmooth.fitting.estimate import Estimate
from jaxsmooth.fitting.shape_buckets import choose_bucket, resize
from jaxsmooth.runtime.compilation import compile_function

# A variance coordinate below this is a standard deviation near 0.
_BOUNDARY_COORDINATE = 0.1

_inferences: WeakKeyDictionary[Estimate, FitInference] = WeakKeyDictionary()


def build_inference(estimate: Estimate) -> FitInference:
    """It is cached for the lifetime of `estimate`. Its `ConditionalFit`s have a padded shape."""
    if estimate not in _inferences:
        layout, sensitivity = build_term_layout(estimate.builder, estimate.settings), None
        if layout.structures or estimate.solution.residual is not None:
            coordinates = build_variance_coordinates(estimate)
            evaluate = partial(_evaluate_on_host, estimate, coordinates)
            sensitivity = Sensitivity.from_evaluator(evaluate, coordinates, layout)
        shrinkage = 0.0 if sensitivity is None else sensitivity.random_shrinkage
        inverse = DenseInverse(estimate.posterior, estimate.penalty_diagonal, shrinkage)
        _inferences[estimate] = FitInference(
            layout, estimate.solution, inverse, estimate.residual_df, sensitivity
        )
    return _inferences[estimate]


def build_variance_coordinates(estimate: Estimate) -> VarianceCoordinates:
    layout = build_term_layout(estimate.builder, estimate.settings)
    total_weight = estimate.linearized.total_weights.sum()
    return VarianceCoordinates.from_solution(
        estimate.family, estimate.model, estimate.solution, layout, total_weight
    )


def get_conditional_fit(estimate: Estimate) -> ConditionalFit:
    """The fit at its estimated variance parameters."""
    solution, inverse = estimate.solution, estimate.posterior.inverse
    return ConditionalFit(solution.coefs, inverse, float(solution.scale), estimate.factor_entries)


def compute_satterthwaite_df(estimate: Estimate, targets: np.ndarray) -> np.ndarray:
    """The degrees of freedom of each row of `targets` times `estimate.parameters`.

    The delta method treats a variance estimated as 0 as known. For such a variance, the fraction
    of a target's variance that is due to the group means has (number of groups − 1) df.
    """
    inference, coordinates = build_inference(estimate), build_variance_coordinates(estimate)
    compute_moments = partial(compute_target_moments, targets)
    # As many points as a stencil has, so that its program is reused.
    points = np.tile(
        coordinates.center, (2 * len(coordinates.center[len(inference.layout.diagonals) :]), 1)
    )
    group_df: list[int] = []
    for term in estimate.builder.random.terms:
        for index in np.unique(term.structure.get_sign_indices()):
            is_known = index < inference.layout.known_count
            if is_known or abs(coordinates.center[index]) > _BOUNDARY_COORDINATE:
                continue
            # This standard deviation doubles the variance of an average group's mean.
            total_weight = estimate.linearized.total_weights.sum()
            deviation = np.sqrt(len(term.levels) / (total_weight * term.mean_square))
            points[len(group_df), index] = np.arcsinh(deviation / coordinates.units[index])
            group_df.append(len(term.levels) - 1)
    df = inference.compute_target_df(targets)
    inverse_df = np.zeros(len(targets))
    if group_df:
        fits = _evaluate_on_host(estimate, coordinates, points)[1]
        variance = compute_moments(get_conditional_fit(estimate))[1].clip(1e-300)
        variances = map_leading_axis(compute_moments, fits)[1][: len(group_df)]
        inverse_df = 1 / np.array(group_df) @ (variances / variance - 1).clip(0, 1) ** 2
    return np.minimum(df, 1 / inverse_df.clip(1e-300))


def evaluate_variance_points(
    estimator: Estimator,
    model: WorkingModel,
    rows: Observations,
    linearized: Observations,
    coefs: Coefficients,
    coordinates: VarianceCoordinates,
    points: AnyArray,
) -> tuple[Array, ConditionalFit]:
    """`evaluate_points` for the likelihood of a fit to `rows`, in JAX."""
    factor = build_posterior_factorization(model, linearized, coefs.dense * model.unpenalized)
    rows = linearized if estimator.family.uses_pseudo_data else rows
    inputs = criterion.CriterionInputs(estimator, rows, factor, model.design.matvec(coefs))

    def factorize(x: Array) -> Any:
        return inputs.decorrelate(coordinates.get_residual(x)).factor

    return evaluate_points(
        partial(inputs.evaluate_coordinates, coordinates),
        factorize,
        coordinates,
        points,
    )


_evaluate_compiled: Callable = compile_function(evaluate_variance_points)


def _evaluate_on_host(
    estimate: Estimate, coordinates: VarianceCoordinates, points: np.ndarray
) -> tuple[AnyArray, ConditionalFit]:
    model, rows = estimate.model, estimate.builder.build_observations()
    padded = resize(
        (model, rows, estimate.linearized, estimate.solution.coefs), choose_bucket(model)
    )
    return _evaluate_compiled(estimate.settings.estimator, *padded, coordinates, points)
