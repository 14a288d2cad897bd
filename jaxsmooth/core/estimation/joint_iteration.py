"""One pass of the loop that moves a likelihood fit's coefficients, λ and dispersion together.

A pass minimizes the criterion of the current weighted least-squares problem plus a correction that
is linear in the coefficients and stands for the change in the weights. At the fixed point, the
gradient of that sum is the exact criterion's.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsmooth.core.design.design_matrix import Coefficients, Gram
from jaxsmooth.core.estimation.laplace import (
    MIN_BARRIER,
    LikelihoodData,
    WorkingProblem,
    get_shape_coordinate,
)
from jaxsmooth.core.estimation.search import SearchOptions, get_grid_size, serialize_batch_if_dense
from jaxsmooth.core.estimation.search_space import SearchSpace
from jaxsmooth.core.families.base import QuadraticLoss, ShapeFamily
from jaxsmooth.core.numerics.optimization.damping import SCAN_THRESHOLD, DampingState
from jaxsmooth.core.numerics.optimization.irls import IrlsStep
from jaxsmooth.core.numerics.optimization.newton import compute_derivatives

MAX_EXTRAPOLATION = 20.0
MAX_LOG_DISPERSION_STEP = 1.5
MAX_LOG_SCALE_DECREASE = 40.0  # from its start, in a family with a shape; for exact fits
INITIAL_BARRIER, BARRIER_REDUCTION = 0.5, 10


class IterationState(NamedTuple):
    x: Array
    is_x_fixed: Array  # until the weights have nearly converged
    log_dispersion: Array
    damping: DampingState
    search_converged: Array
    is_diverging: Array
    barrier: Array
    newton_threshold: Array  # the true curvature is used once the last change is below this
    shape_coordinate: Array | None

    @classmethod
    def initialize(cls, data: LikelihoodData, x: Array, is_local: Array) -> "IterationState":
        """A local search has no grid search and takes short steps, so it stays near `x`."""
        damping, false = DampingState.initialize(len(x)), jnp.array(False)
        max_step = jnp.where(is_local, 0.5, damping.max_step)
        damping = damping._replace(verified=is_local, max_step=max_step)
        barrier = jnp.full((), INITIAL_BARRIER if data.family.needs_barrier else MIN_BARRIER)
        log_dispersion, shape = jnp.log(data.dispersion), get_shape_coordinate(data.family)
        return cls(x, is_local, log_dispersion, damping, false, false, barrier, jnp.ones(()), shape)

    def apply(self, data: LikelihoodData, space: SearchSpace) -> tuple[LikelihoodData, SearchSpace]:
        """The initial `data` and `space`, at this state's dispersion and shape."""
        updated = data._replace(dispersion=jnp.exp(self.log_dispersion))
        updated = updated.with_shape_coordinate(self.shape_coordinate)
        return updated, _rescale_space(space, data, updated)


def _rescale_space(space: SearchSpace, old: LikelihoodData, new: LikelihoodData) -> SearchSpace:
    """`space` in the deviance's unit at the new shape, so that an x keeps its smoothness."""
    if not old.family.has_shape:
        return space
    shift = new.family.compute_log_deviance_unit(new.rows)
    shift -= old.family.compute_log_deviance_unit(old.rows)
    return space._replace(
        log_lam_upper=space.log_lam_upper + shift,
        log_lam_lower=space.log_lam_lower + shift,
        theta_unit=space.theta_unit * jnp.exp(-shift / 2),
    )


def run_pass(
    options: SearchOptions,
    data: LikelihoodData,
    space: SearchSpace,
    deviance: Array | None,
    max_log_dispersion: Array | float,
    eta: Array,
    state: IterationState,
) -> IrlsStep:
    """`deviance` may replace the true one where the minimum does not depend on it."""
    min_log_scale = jnp.log(data.dispersion) - MAX_LOG_SCALE_DECREASE
    data, space = state.apply(data, space)
    (family, model, rows, dispersion), method = data, options.method
    is_newton = state.damping.change < state.newton_threshold
    expand_loss = partial(data.expand_loss, in_search=True, barrier=state.barrier)

    def linearize(trial: LikelihoodData) -> QuadraticLoss:
        expansion = trial.expand_loss(eta, in_search=True, barrier=state.barrier)
        positive = trial.family.compute_positive_weights(expansion, rows, trial.dispersion)
        return expansion._replace(weights=jnp.where(is_newton, expansion.weights, positive))

    expansion = linearize(data)
    weight_derivatives = jax.jvp(expand_loss, (eta,), (jnp.ones_like(eta),))[1].weights
    problem = data.build_working_problem(eta, method == "gcv", expansion, deviance)
    correction = _compute_weight_gradient_correction(
        method, data, problem, space.to_parameters(state.x), eta, expansion, weight_derivatives
    )
    update = serialize_batch_if_dense(partial(_update_parameters, options), problem.factor)
    x, damping, search_converged, coefs = update(problem, correction, space, state)
    step = model.design.matvec(coefs) - eta

    log_dispersion, dispersion_change = state.log_dispersion, jnp.zeros(())
    shape_coordinate = state.shape_coordinate

    def compute_criterion(log_dispersion: Array, shape_coordinate: Array | None = None) -> Array:
        trial = data._replace(dispersion=jnp.exp(log_dispersion))
        trial = trial.with_shape_coordinate(shape_coordinate)
        if family.has_scale and not family.has_shape:  # the weights do not depend on a scale
            trial_problem = problem._replace(dispersion=trial.dispersion)
        else:
            trial_problem = trial.build_working_problem(eta, False, linearize(trial))
        params = _rescale_space(space, data, trial).to_parameters(x)
        likelihood = "ml" if method == "ml" else "reml"
        value = _compute_corrected_criterion(likelihood, trial_problem, correction, params)
        return value - trial.compute_saturated_loglik()

    if isinstance(family, ShapeFamily):
        start = jnp.stack([log_dispersion, family.to_shape_coordinate(family.shape)])
        (log_dispersion, shape_coordinate), dispersion_change = _update_scale_and_shape(
            compute_criterion, start, min_log_scale, family.shape_bounds, is_newton
        )
    elif family.dispersion is not None:
        log_dispersion, dispersion_change = _update_dispersion(
            compute_criterion, log_dispersion, max_log_dispersion
        )
    weights, mean_weight = jnp.abs(expansion.weights), jnp.sum(rows.total_weights) / problem.n
    change = weights @ (step**2 - 1e-24 * eta**2) / (dispersion if family.has_scale else 1)
    # Separation: `change` is below tolerance while some |Δη| is large, so no finite MLE exists.
    has_large_step = jnp.any((jnp.abs(step) > (1 + jnp.abs(eta)) / 200) & (rows.counts != 0))
    is_diverging = (
        (change < 1e-7 * jnp.minimum(mean_weight, 1)) & has_large_step & family.can_separate
    )
    barrier, total_change = state.barrier, change + dispersion_change
    if family.needs_barrier:
        # The barrier is lowered each time that the fit has nearly reached its minimum.
        total_change += (barrier > MIN_BARRIER) * SCAN_THRESHOLD
        lowered = jnp.maximum(barrier / BARRIER_REDUCTION, MIN_BARRIER)
        barrier = jnp.where(weights @ step**2 < barrier * mean_weight, lowered, barrier)
    damping, converged = damping.update_convergence(total_change)
    finished = (converged & ~state.is_x_fixed) | is_diverging

    # Where no row's curvature changes by half, the quadratic holds and no line search is needed.
    is_safe = (
        jnp.all(jnp.abs(weight_derivatives * step) <= expansion.weights / 2) & family.is_canonical
    )
    updated = state._replace(
        x=x,
        is_x_fixed=state.is_x_fixed & (change > 0.1),
        log_dispersion=log_dispersion,
        shape_coordinate=shape_coordinate,
        damping=damping,
        search_converged=search_converged,
        is_diverging=is_diverging,
        barrier=barrier,
    )
    if not family.is_canonical:
        # The Hessian was indefinite: discard the pass, and get closer before the next attempt.
        is_discarded = is_newton & ~jnp.isfinite(total_change)
        retry = state._replace(newton_threshold=state.damping.change / 10)
        updated = jax.tree.map(partial(jnp.where, is_discarded), retry, updated)
        step = jnp.where(is_discarded, 0, step)

    def compute_loss(eta: Array) -> Array:
        return jnp.sum(expand_loss(eta).loss)

    _, score, weights = expansion
    return IrlsStep(eta + step, compute_loss, score, weights, finished, updated, is_safe)


def _compute_weight_gradient_correction(
    method: str,
    data: LikelihoodData,
    problem: WorkingProblem,
    params: Array,
    eta: Array,
    expansion: QuadraticLoss,
    weight_derivatives: Array,
) -> Coefficients:
    """The gradient of the criterion in the coefficients, through the weights in log|A| or edf."""

    def compute_criterion(gram: Gram) -> Array:
        if problem.fisher_gram is not None:
            trial = problem._replace(fisher_gram=gram)
        elif problem.barrier_free_gram is not None:
            trial = problem._replace(barrier_free_gram=gram)
        else:
            trial = problem._replace(factor=problem.factor.with_gram(gram))
        return trial.compute_criterion(method, params, lax.stop_gradient)

    design, arguments = data.model.design, ((eta,), (jnp.ones_like(eta),))
    if problem.fisher_gram is not None:
        weight_derivatives = jax.jvp(data.compute_fisher_weights, *arguments)[1]
    elif problem.barrier_free_gram is not None:
        compute_weights = partial(data.compute_barrier_free_weights, expansion)
        weight_derivatives = jax.jvp(compute_weights, *arguments)[1]
    gram = problem.fisher_gram or problem.barrier_free_gram or problem.factor.products.gram
    per_weight = design.compute_quadratic_forms(jax.grad(compute_criterion)(gram))
    return design.rmatvec(weight_derivatives * per_weight)


def _compute_corrected_criterion(
    method: str, problem: WorkingProblem, correction: Coefficients, params: Array
) -> Array:
    terms, compute_coefficients = problem.solve(params, method == "ml")
    if method == "gcv":
        value = problem.compute_criterion(method, params)
    else:
        value = problem.compute_likelihood_criterion(method, terms)
    return sum(jax.tree.leaves(jax.tree.map(jnp.vdot, correction, compute_coefficients())), value)


def _update_parameters(
    options: SearchOptions,
    problem: WorkingProblem,
    correction: Coefficients,
    space: SearchSpace,
    state: IterationState,
) -> tuple[Array, DampingState, Array, Coefficients]:
    """The next x and damping state, whether the search converged, and the coefficients there."""
    model = problem.factor.model
    target, converged = space.search(
        partial(_compute_corrected_criterion, options.method, problem, correction),
        get_grid_size(options.method, space, model),
        model.random,
        start=state.x,
        explore=state.damping.explore,
        optimizer=options.optimizer,
        is_inner_loop=True,
    )
    target = jnp.where(state.is_x_fixed, state.x, target)
    x, damping = state.damping.compute_damped_step(state.x, target, space.box, MAX_EXTRAPOLATION)
    return x, damping, converged, problem.factor.compute_coefficients(space.to_parameters(x))


def _update_dispersion(
    compute_criterion: Callable[[Array], Array], start: Array, max_log_dispersion: Array | float
) -> tuple[Array, Array]:
    """A bounded Newton step in the log dispersion, and the decrease that it predicts."""
    _, (gradient,), ((curvature,),) = compute_derivatives(
        lambda x: compute_criterion(x[0]), start[None]
    )
    step = -gradient / _limit_step(curvature, gradient, MAX_LOG_DISPERSION_STEP)
    updated = jnp.minimum(start + jnp.nan_to_num(step), max_log_dispersion)
    return updated, _predict_decrease(gradient, updated - start)


def _update_scale_and_shape(
    compute_criterion: Callable[[Array, Array], Array],
    start: Array,
    min_log_scale: Array,
    shape_bounds: tuple[float, float],
    is_near_mode: Array,
) -> tuple[Array, Array]:
    """`_update_dispersion` for `start` = (log scale, shape coordinate), by eliminating the scale.

    The shape moves only near the mode and the best scale, where its profile is informative.
    """

    def compute_gradient(x: Array) -> tuple[Array, Array]:
        gradient = jax.jacfwd(lambda x: compute_criterion(x[0], x[1]))(x)
        return gradient, gradient

    hessian, gradient = jax.jacfwd(compute_gradient, has_aux=True)(start)
    curvature = _limit_step(hessian[0, 0], gradient[0], MAX_LOG_DISPERSION_STEP)
    scale_step, coupling = -gradient[0] / curvature, hessian[0, 1] / curvature
    is_exact_fit = start[0] + scale_step < min_log_scale
    scale_step = jnp.maximum(scale_step, min_log_scale - start[0])
    profile_gradient = gradient[1] - coupling * gradient[0]
    profile_curvature = hessian[1, 1] - coupling * hessian[0, 1]
    shape_step = -profile_gradient / _limit_step(profile_curvature, profile_gradient, 1)
    can_move = is_near_mode & (jnp.abs(scale_step) < 0.5) & ~is_exact_fit
    shape_step = jnp.where(can_move, shape_step, 0)
    shape = jnp.clip(start[1] + jnp.nan_to_num(shape_step), *shape_bounds)
    log_scale = start[0] + jnp.nan_to_num(scale_step - coupling * (shape - start[1]))
    decrease = _predict_decrease(gradient[0], scale_step)
    decrease += _predict_decrease(profile_gradient, shape - start[1])
    return jnp.stack([log_scale, shape]), decrease


def _limit_step(curvature: Array, gradient: Array, max_step: float) -> Array:
    """`curvature`, raised until it is positive and the Newton step is at most `max_step`."""
    return jnp.maximum(curvature, jnp.abs(gradient) / max_step + 1e-12)


def _predict_decrease(gradient: Array, step: Array) -> Array:
    return jnp.where(jnp.abs(gradient) < 1e-7, 0, jnp.abs(gradient * step))
