"""Huber's equations with a ridge penalty: their linear algebra, warm start and derivatives."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsmooth.core.estimation.ridge.design import RidgeSystem, StandardizedDesign, zero_intercept
from jaxsmooth.core.numerics.derivatives import attach_implicit_jvp
from jaxsmooth.core.numerics.huber import NORMAL_MAD, compute_robust_scale, huber_psi
from jaxsmooth.core.numerics.huber_solver import HuberStart, NewtonSystem, solve_huber

RELATIVE_RESOLUTION = 1e-13  # a scale below this fraction of the fit's magnitude counts as 0
WARM_START_STEPS = 4
LOG_RESIDUAL_DENSITY = 0.43  # the density of log |r| at its median, for normal errors


class HuberRidgeProblem(NamedTuple):
    """A `HuberProblem` with the penalty k·D."""

    design: StandardizedDesign
    y: Array
    k: Array
    t: Array

    @property
    def counts(self) -> Array:
        return self.design.counts

    def matvec(self, theta: Array) -> Array:
        return self.design.matvec(theta)

    def rmatvec(self, values: Array) -> Array:
        return self.design.rmatvec(values)

    def factorize(self, theta: Array, weights: Array) -> NewtonSystem:
        system = RidgeSystem.from_gram(self.design.compute_gram(weights), self.k)
        solve = system.solve_jittered
        return NewtonSystem(
            lambda values: solve(self.rmatvec(values)),
            lambda score: solve(self.rmatvec(score) - self.k * zero_intercept(theta)),
            lambda step: step @ system.matrix @ step,
            lambda step: self.k * step @ zero_intercept(step),
        )

    def compute_resolution(self, theta: Array, initial_scale: Array) -> Array:
        magnitude = jnp.sum(jnp.abs(theta)) * lax.rsqrt(jnp.sum(self.counts))
        return RELATIVE_RESOLUTION * (magnitude + initial_scale) + 1e-140


class HuberFit(NamedTuple):
    theta: Array
    scale: Array
    scaled_residuals: Array  # r/s; if s = 0, it is 0 where r = 0 and ±1e150 elsewhere
    converged: Array


def fit_huber_ridge(problem: HuberRidgeProblem, start: HuberStart) -> HuberFit:
    """The solution that is reached from `start`, differentiable in `problem`."""
    fixed, theta, initial_scale = lax.stop_gradient((problem, start.theta, start.scale))
    theta, scale, converged = solve_huber(fixed, HuberStart(theta, initial_scale, start.is_warm))

    has_scale, residuals = scale > 0, fixed.y - fixed.matvec(theta)
    threshold = fixed.t * jnp.maximum(scale, fixed.compute_resolution(theta, initial_scale))
    outlier_sign = jnp.where(jnp.abs(residuals) > threshold, jnp.sign(residuals), 0)
    theta, scale = attach_implicit_jvp(
        _evaluate_equations, _solve_jacobian, (theta, scale), (problem, outlier_sign, has_scale)
    )

    scaled = (problem.y - problem.matvec(theta)) / jnp.where(has_scale, scale, 1)
    return HuberFit(theta, scale, jnp.where(has_scale, scaled, outlier_sign * 1e150), converged)


def refine_warm_start(
    problem: HuberRidgeProblem, system: RidgeSystem, theta: Array, scale: Array
) -> tuple[Array, Array]:
    """Quasi-Newton steps from (`theta`, `scale`), which reuse `system` and compute no median."""
    (design, y, _, t), system, theta, scale = lax.stop_gradient((problem, system, theta, scale))
    row_fractions = design.counts / jnp.sum(design.counts)

    def compute_fraction_within(residuals: Array, bound: Array) -> Array:
        return jnp.sum(jnp.where(jnp.abs(residuals) <= bound, row_fractions, 0))

    def take_step(_: int, state: tuple[Array, Array]) -> tuple[Array, Array]:
        theta, scale = state
        residuals = y - design.matvec(theta)
        quantile_error = 0.5 - compute_fraction_within(residuals, NORMAL_MAD * scale)
        scale *= jnp.exp(quantile_error / LOG_RESIDUAL_DENSITY)
        score = design.rmatvec(design.counts * huber_psi(residuals, t * scale))
        return theta + system.solve_jittered(score) / inlier_fraction, scale

    inlier_fraction = jnp.maximum(compute_fraction_within(y - design.matvec(theta), t * scale), 0.5)
    return lax.fori_loop(0, WARM_START_STEPS, take_step, (theta, scale))


def _evaluate_equations(root: tuple[Array, Array], inputs: tuple) -> tuple[Array, Array]:
    """The equations of θ and s, with the set of outliers fixed."""
    (theta, scale), ((design, y, k, t), outlier_sign, has_scale) = root, inputs
    residuals = y - design.matvec(theta)
    psi = jnp.where(outlier_sign == 0, residuals, outlier_sign * t * scale)
    gradient = k * zero_intercept(theta) - design.rmatvec(design.counts * psi)
    return gradient, scale - has_scale * compute_robust_scale(residuals, design.counts, scale)


def _solve_jacobian(
    root: tuple[Array, Array], inputs: tuple, rhs: tuple[Array, Array]
) -> tuple[Array, Array]:
    """J⁻¹·`rhs` for the Jacobian J of `_evaluate_equations`, by block elimination of θ."""
    (theta, scale), ((design, y, k, t), outlier_sign, has_scale) = root, inputs
    system = RidgeSystem.from_gram(design.compute_gram(design.counts * (outlier_sign == 0)), k)
    scale_gradient = jax.grad(compute_robust_scale)(y - design.matvec(theta), design.counts, scale)
    scale_gradient = has_scale * design.rmatvec(scale_gradient)
    fixed_scale_step = system.solve(rhs[0])
    theta_per_scale = system.solve(design.rmatvec(design.counts * outlier_sign * t))
    schur_complement = 1 + scale_gradient @ theta_per_scale
    scale_step = (rhs[1] - scale_gradient @ fixed_scale_step) / schur_complement
    return fixed_scale_step + scale_step * theta_per_scale, scale_step
