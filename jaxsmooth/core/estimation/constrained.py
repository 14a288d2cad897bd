"""The penalized fit under linear inequalities Kβ ≥ 0, at the λ and θ of the unconstrained fit.

Each Newton step minimizes a quadratic with Hessian A under the constraints. Its dual is a small
problem in nonnegative multipliers μ with Hessian KA⁻¹K', and adding K'μ to the right-hand side then
gives every coefficient, the random effects included. Derivatives keep the active constraints.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsmooth.core.design.design_matrix import Coefficients
from jaxsmooth.core.estimation.criteria import compute_edf_and_rss
from jaxsmooth.core.estimation.laplace import LikelihoodData
from jaxsmooth.core.estimation.solver import Solver, WorkingSolution
from jaxsmooth.core.estimation.working_problem import build_working_factorization
from jaxsmooth.core.factorizations.dense import DenseFactorization
from jaxsmooth.core.families.base import LossKind, QuadraticLoss
from jaxsmooth.core.families.registry import FAMILIES
from jaxsmooth.core.model.decorrelation import decorrelate
from jaxsmooth.core.numerics.derivatives import attach_implicit_jvp
from jaxsmooth.core.numerics.linalg import solve_cholesky
from jaxsmooth.core.numerics.optimization.irls import IrlsStep, run_irls
from jaxsmooth.core.numerics.optimization.nonnegative import JITTER, find_support, solve_on_support
from jaxsmooth.core.numerics.status import Status

STEP_TOLERANCE = 1e-14  # on a step's weighted mean square, relative to the scale
# The losses that are constrained through their Gaussian equivalent, which for Huber's is a one-step
# estimate, and the power of the scale that their dispersion is proportional to.
SCALE_POWERS = {LossKind.QUADRATIC: 1, LossKind.ROBUST: 0.5}


class _DualProblem(NamedTuple):
    """Each constraint is scaled to have variance 1 under A⁻¹."""

    constraints: Array  # (m, size)
    directions: Array  # KA⁻¹, on the same columns
    penalty: Array  # the diagonal of S on those columns
    hessian: Array  # KA⁻¹K'
    values: Array  # Kβ at the unconstrained minimum

    @classmethod
    def from_factor(cls, factor: DenseFactorization, params: Array) -> "_DualProblem":
        constraints, system = jnp.asarray(factor.model.constraints), factor.reduce(params)
        solved = solve_cholesky(system.matrix, system.diagonal, system.vector)
        size = constraints.shape[1]
        coefs = solved.solution[:size] + factor.products.centering_coefficients[:size]
        directions = constraints @ solved.inverse[:size, :size]
        variances = lax.stop_gradient(jnp.sum(directions * constraints, axis=1))
        scales = lax.rsqrt(jnp.where(variances > 0, variances, 1))[:, None]
        constraints, directions = scales * constraints, scales * directions
        hessian = directions @ constraints.T
        return cls(constraints, directions, system.diagonal[:size], hessian, constraints @ coefs)

    def compute_edf_reductions(self, is_active: Array) -> Array:
        """What the active constraints subtract from the diagonal of A⁻¹C'WC, (size,)."""
        inverse = solve_on_support(self.hessian, self.values, is_active).inverse
        products = self.constraints - self.directions * self.penalty
        return jnp.sum((inverse * is_active) @ self.directions * products, axis=0)

    def compute_coefficients(
        self, factor: DenseFactorization, params: Array, is_active: Array
    ) -> Coefficients:
        multipliers = solve_on_support(self.hessian, self.values, is_active).solution
        rhs = factor.products.rhs
        dense = rhs.dense.at[: self.constraints.shape[1]].add(multipliers @ self.constraints)
        products = factor.products._replace(rhs=rhs._replace(dense=dense))
        return factor.with_products(products).compute_coefficients(params)


class ConstrainedProblem(NamedTuple):
    """A loss with independent rows, at fixed parameters. `eta` never includes the offset."""

    data: LikelihoodData
    params: Array
    centering: Array  # unpenalized coefficients near the solution, which prevent cancellation

    def factorize(self, eta: Array, expansion: QuadraticLoss) -> DenseFactorization:
        model = self.data.model
        centered = eta - model.design.matvec(Coefficients(self.centering))
        factor = build_working_factorization(model, centered, expansion)
        return factor.with_products(factor.products._replace(centering_coefficients=self.centering))

    def find_mode(self, eta: Array, scale: Array) -> tuple[Array, Array, Array]:
        """η at the constrained minimum, the active constraints, and whether they converged."""
        data, params = self.data, self.params

        def take_step(eta: Array, _: tuple) -> IrlsStep:
            expansion = data.expand_loss(eta, in_search=True)
            weights = data.family.compute_positive_weights(expansion, data.rows, data.dispersion)
            factor = self.factorize(eta, expansion._replace(weights=weights))
            dual = _DualProblem.from_factor(factor, params)
            state = find_support(dual.hessian, dual.values)
            target = data.model.design.matvec(dual.compute_coefficients(factor, params, state[0]))
            tolerance = STEP_TOLERANCE * scale * jnp.sum(data.rows.counts)
            converged = weights @ (target - eta) ** 2 <= tolerance

            def compute_loss(eta: Array) -> Array:
                return jnp.sum(data.compute_losses(eta))

            return IrlsStep(target, compute_loss, expansion.score, weights, converged, state)

        initial = jnp.zeros(len(data.model.constraints), bool), jnp.array(False)
        eta, (is_active, is_solved), converged = run_irls(take_step, eta, initial)
        return eta, is_active, is_solved & converged

    def compute_edf(self, factor: DenseFactorization, is_active: Array) -> tuple[Array, Array]:
        """The edf with the active constraints as equalities, and each column's reduction."""

        def compute_logdet(params: Array) -> Array:
            dual = _DualProblem.from_factor(factor, params)
            return solve_on_support(dual.hessian, dual.values, is_active).logdet

        direction = factor.model.random.compute_scaling_direction(self.params)
        dual = _DualProblem.from_factor(factor, self.params)
        inverse = solve_on_support(dual.hessian, dual.values, is_active).inverse
        rank = jnp.sum(is_active) - JITTER * jnp.diag(inverse) @ is_active
        reduction = rank + jax.jvp(compute_logdet, (self.params,), (direction,))[1]
        edf = compute_edf_and_rss(factor, self.params)[0] - reduction
        return edf, dual.compute_edf_reductions(is_active)


def impose_constraints(solver: Solver, solution: WorkingSolution) -> WorkingSolution:
    """The fit under `solver.model.constraints`, from the unconstrained `solution`."""
    if solver.model.constraints is None:
        return solution
    family, model, rows = solver.family.with_shape(solution.shape), solver.model, solver.rows
    scale_power = SCALE_POWERS.get(family.loss_kind, 0)
    if is_quadratic := family.loss_kind in SCALE_POWERS:
        family = FAMILIES["gaussian"]
        model, rows = decorrelate(model, solver.linearize(solution), solution.residual)
    data = LikelihoodData(family, model, rows, solution.dispersion)
    params, start = solution.selected.params, model.design.matvec(solution.coefs)
    centering = lax.stop_gradient(solution.coefs.dense * model.unpenalized)
    problem, eta = ConstrainedProblem(data, params, centering), lax.stop_gradient(start)
    if not is_quadratic:
        scale = lax.stop_gradient(solution.scale)
        eta, is_active, converged = lax.stop_gradient(problem).find_mode(eta, scale)
        eta = attach_implicit_jvp(_compute_newton_step, _get_rhs, eta, (problem, is_active))
    factor = problem.factorize(eta, data.expand_loss(eta))
    dual = _DualProblem.from_factor(factor, params)
    if is_quadratic:
        is_active, converged = find_support(*lax.stop_gradient((dual.hessian, dual.values)))
    coefs = dual.compute_coefficients(factor, params, is_active)

    if not (is_quadratic or family.is_canonical):
        factor = factor.with_gram(model.design.compute_gram(data.compute_fisher_weights(eta)))
    (edf, reductions), row_count = problem.compute_edf(factor, is_active), jnp.sum(rows.counts)
    increase = solve_on_support(dual.hessian, dual.values, is_active).quadratic_form
    scale = solution.scale + _estimate_scale(data, model.design.matvec(coefs), edf)
    scale -= _estimate_scale(data, start, solution.edf)
    if family.has_scale:  # the likelihood is profiled over the scale
        increase = row_count * jnp.log1p(increase / (row_count * solution.scale))
    constrained = solution._replace(
        coefs=coefs,
        edf=edf,
        scale=scale,
        dispersion=solution.dispersion * (scale / solution.scale) ** scale_power,
        loglik=solution.loglik - increase / 2,
    )
    solution = jax.tree.map(partial(jnp.where, jnp.any(is_active)), constrained, solution)
    has_failed = ~converged & (solution.status < Status.NOT_CONVERGED)
    return solution._replace(
        edf_reductions=reductions,
        status=jnp.where(has_failed, Status.NOT_CONVERGED, solution.status).astype(jnp.int32),
    )


def _compute_newton_step(eta: Array, inputs: tuple[ConstrainedProblem, Array]) -> Array:
    """It is 0 at the mode, where its Jacobian in η is I."""
    problem, is_active = inputs
    factor = problem.factorize(eta, problem.data.expand_loss(eta))
    dual = _DualProblem.from_factor(factor, problem.params)
    coefs = dual.compute_coefficients(factor, problem.params, is_active)
    return eta - factor.model.design.matvec(coefs)


def _get_rhs(root: Array, inputs: tuple, rhs: Array) -> Array:
    return rhs


def _estimate_scale(data: LikelihoodData, eta: Array, edf: Array) -> Array:
    deviance = jnp.sum(data.compute_deviances(data.expand_loss(eta)))
    compute_mean = partial(data.compute_mean, eta)
    return data.family.estimate_scale(data.rows, compute_mean, deviance, edf, data.dispersion)
