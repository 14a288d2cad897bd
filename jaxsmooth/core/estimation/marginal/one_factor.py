"""One grouping factor: the likelihood is a product of small integrals, one for each group.

The mode is u (q, m), where a group's effects are Λu. Arrays have the groups on their last axis, so
that the arithmetic on q × q matrices is vectorized over them.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsmooth.core.design.design_matrix import Coefficients
from jaxsmooth.core.estimation.marginal.likelihood import (
    MAX_MODE_STEPS,
    MarginalLikelihood,
    MarginalParameters,
    ModeExpansion,
)
from jaxsmooth.core.estimation.marginal.quadrature import Quadrature
from jaxsmooth.core.families.base import QuadraticLoss

MIN_PIVOT = 1e-3  # replaces the curvature of a group where its loss is not convex


class _NodeInputs(NamedTuple):
    fixed_predictor: Array
    factor: Array
    dispersion: Array
    mode: Array
    inverse_root: Array
    value_at_mode: Array


class OneFactorLikelihood(MarginalLikelihood):
    def initialize_mode(self, params: Array, coefs: Coefficients | None = None) -> Array:
        if coefs is None:
            return jnp.zeros((self.effect_count, len(self._multiplicities)))
        factor = self._build_factor(params)
        products = factor.T @ factor
        jitter = (1e-12 * jnp.trace(products) + 1e-100) * jnp.eye(len(factor))
        return _solve_systems((products + jitter)[:, :, None], factor.T @ coefs.groups.T)

    def solve_mode(
        self, parameters: MarginalParameters, start: Array, tolerance: float
    ) -> tuple[Array, Array]:
        """Newton's method, in which each group halves its step until its objective decreases.

        Most calls end after one step. That step is bounded instead, which saves the objective.
        """
        fixed_predictor = self.fixed_columns @ parameters.fixed_effects
        factor, data = self._build_factor(parameters.params), self.build_data(parameters.dispersion)
        scale, multiplicities = self.get_scale(parameters.dispersion), self._multiplicities
        infinities = jnp.full_like(multiplicities, jnp.inf)

        def iterate(state: tuple) -> tuple:
            mode, value, step, decrement, _, iteration = state
            trial, is_first = mode + step, iteration == 0
            eta = self._compute_predictor(fixed_predictor, factor, trial)
            gradient, hessian = self._expand_groups(data.expand_loss(eta, True), factor, trial)
            trial_value = lax.cond(
                is_first,
                lambda: infinities,
                lambda: self._compute_values(data.compute_losses(eta), trial),
            )
            newton_step = -_solve_systems(hessian, gradient)
            trial_decrement = -jnp.sum(newton_step * gradient, axis=0) / scale
            newton_step /= jnp.where(is_first, jnp.sqrt(jnp.maximum(trial_decrement, 1)), 1)
            is_accepted = trial_value <= value + 1e-11 * (jnp.abs(value) + scale)
            is_accepted &= jnp.isfinite(trial_decrement)
            decrement = jnp.where(is_accepted, trial_decrement, decrement)
            return (
                jnp.where(is_accepted, trial, mode),
                jnp.where(is_accepted, trial_value, value),
                jnp.where(is_accepted, newton_step, step / 2),
                decrement,
                jnp.sum(multiplicities * decrement),
                iteration + 1,
            )

        def should_continue(state: tuple) -> Array:
            """An infinite total means that `start` is outside the loss's domain."""
            total, iteration = state[-2:]
            is_unfinished = (total > tolerance) & (total < jnp.inf) & (iteration < MAX_MODE_STEPS)
            return (iteration == 0) | is_unfinished

        state = (start, infinities, jnp.zeros_like(start), infinities, jnp.zeros(()), 0)
        mode, _, step, _, total, _ = lax.while_loop(should_continue, iterate, state)
        return mode + step, jnp.where(total <= tolerance, total, jnp.inf)

    def solve_jacobian(self, jacobian: Array, rhs: Array) -> Array:
        return _solve_systems(jacobian, rhs)

    def compute_effects(self, params: Array, mode: Array) -> Coefficients:
        effects = _multiply(self._build_factor(params), mode)
        return Coefficients(jnp.zeros(len(self.model.unpenalized)), effects.T)

    def expand_at_mode(
        self, parameters: MarginalParameters, mode: Array, quadrature: Quadrature | None
    ) -> ModeExpansion:
        fixed_effects, params, dispersion = parameters
        fixed_predictor, factor = self.fixed_columns @ fixed_effects, self._build_factor(params)
        data, multiplicities = self.build_data(dispersion), self._multiplicities
        eta = self._compute_predictor(fixed_predictor, factor, mode)
        expansion = data.expand_loss(eta, self.in_search)
        gradients, hessians = self._expand_groups(expansion, factor, mode)
        weights = self.compute_expected_weights(data, eta)
        curvatures = hessians if weights is None else self._compute_hessians(factor, weights)
        logdets, inverse_root = _compute_inverse_roots(curvatures)
        scale = self.get_scale(dispersion)
        by_group = multiplicities * (jnp.sum(mode**2, axis=0) / scale + logdets)
        total = jnp.sum(expansion.loss) / scale + jnp.sum(by_group) / 2
        if quadrature is not None:
            values = self._compute_values(expansion.loss, mode)
            inputs = _NodeInputs(fixed_predictor, factor, dispersion, mode, inverse_root, values)
            integrate = (
                quadrature.linearize_log_integrals
                if self.in_search
                else quadrature.sum_log_integrals
            )
            total -= integrate(self._compute_log_integrand, inputs, multiplicities)
        return ModeExpansion(total, gradients, hessians)

    @property
    def effect_count(self) -> int:
        """q, the effects of each group."""
        assert self.model.design.groups is not None
        return self.model.design.groups.width

    def compute_row_deviations(self, parameters: MarginalParameters) -> Array:
        """The standard deviation of each row's random predictor, (n,)."""
        loadings = self._get_group_rows()[1] @ self._build_factor(parameters.params)
        return jnp.sqrt(self.get_scale(parameters.dispersion) * jnp.sum(loadings**2, axis=1))

    @property
    def _multiplicities(self) -> Array:
        multiplicities, groups = self.model.group_multiplicities, self.model.design.groups
        assert groups is not None
        return jnp.ones(groups.cell_count) if multiplicities is None else multiplicities

    def _get_group_rows(self) -> tuple[Array, Array]:
        """Each row's group (n,), and its values (n, q)."""
        assert self.model.design.groups is not None
        return self.model.design.groups.get_sparse_rows()

    def _build_factor(self, params: Array) -> Array:
        """Λ, (q, q)."""
        entries, indices = self.model.random.build_group_factor(params), range(self.effect_count)
        return jnp.array([[entries.get((i, j), 0.0) for j in indices] for i in indices])

    def _sum_by_group(self, values: Array) -> Array:
        """From (n, k) to (k, m), for one copy of each group."""
        multiplicities = self._multiplicities
        sums = jnp.zeros((len(multiplicities), values.shape[1]))
        sums = sums.at[self._get_group_rows()[0]].add(values, mode="promise_in_bounds")
        return sums.T / jnp.where(multiplicities == 0, 1, multiplicities)

    def _compute_predictor(self, fixed_predictor: Array, factor: Array, mode: Array) -> Array:
        codes, values = self._get_group_rows()
        effects = _multiply(factor, mode).T.at[codes].get(mode="promise_in_bounds")
        return fixed_predictor + jnp.sum(values * effects, axis=1)

    def _compute_hessians(self, factor: Array, weights: Array) -> Array:
        """Λ'Z'WZΛ + I for each group."""
        values = self._get_group_rows()[1]
        products = (values[:, :, None] * values[:, None]).reshape(len(values), -1)
        grams = self._sum_by_group(products * weights[:, None])
        scaled = _multiply(factor.T, grams.reshape(*factor.shape, -1))
        return _multiply(factor.T, scaled.swapaxes(0, 1)) + np.eye(len(factor))[:, :, None]

    def _compute_values(self, losses: Array, mode: Array) -> Array:
        """Each group's loss plus |u|²/2, which the mode minimizes."""
        return self._sum_by_group(losses[:, None])[0] + jnp.sum(mode**2, axis=0) / 2

    def _expand_groups(
        self, expansion: QuadraticLoss, factor: Array, mode: Array
    ) -> tuple[Array, Array]:
        """The gradients (q, m) and the Hessians (q, q, m) of `_compute_values`."""
        scores = self._sum_by_group(self._get_group_rows()[1] * expansion.score[:, None])
        return mode - _multiply(factor.T, scores), self._compute_hessians(factor, expansion.weights)

    def _compute_log_integrand(self, inputs: _NodeInputs, node: Array) -> Array:
        """The nodes are centered at each group's mode, and scaled by its curvature."""
        fixed_predictor, factor, dispersion, mode, inverse_root, value_at_mode = inputs
        data, scale = self.build_data(dispersion), self.get_scale(dispersion)
        point = mode + scale**0.5 * jnp.sum(node[:, None, None] * inverse_root, axis=0)
        eta, is_valid = self._compute_predictor(fixed_predictor, factor, point), jnp.array(True)
        if self.family.can_leave_range:  # an impossible mean has the likelihood 0
            is_valid = jnp.isfinite(data.compute_losses(lax.stop_gradient(eta)))
            eta = jnp.where(is_valid, eta, self._compute_predictor(fixed_predictor, factor, mode))
        losses = jnp.where(is_valid, data.compute_losses(eta, self.in_search), 1e100)
        return (value_at_mode - self._compute_values(losses, point)) / scale


def _multiply(matrix: Array, values: Array) -> Array:
    """`matrix` (q, q) times `values` (q, ...), in a form that XLA fuses with its neighbors."""
    return jnp.sum(jnp.expand_dims(matrix, range(2, values.ndim + 1)) * values[None], axis=1)


@jax.jit
def _compute_inverse_roots(matrices: Array) -> tuple[Array, Array]:
    """log|A| and L⁻¹, where A = LL', for `matrices` (q, q, m)."""
    size = len(matrices)
    inverse = jnp.broadcast_to(np.eye(size)[:, :, None], matrices.shape)
    logdets, rows = [], []
    for j in range(size):
        pivot = jnp.where(matrices[j, j] > 0, matrices[j, j], MIN_PIVOT)
        reciprocal_root = lax.rsqrt(pivot)
        column, row = matrices[j] * reciprocal_root, inverse[j] * reciprocal_root
        logdets.append(jnp.log(pivot))
        rows.append(row)
        if j + 1 < size:
            matrices = matrices - column[:, None] * column[None]
            inverse = inverse - column[:, None] * row[None]
    return sum(logdets[1:], logdets[0]), jnp.stack(rows)


def _solve_systems(matrices: Array, rhs: Array) -> Array:
    """A⁻¹b for `matrices` (q, q, m) and `rhs` (q, m)."""
    inverse_roots = _compute_inverse_roots(matrices)[1]
    return jnp.sum(inverse_roots * jnp.sum(inverse_roots * rhs[None], axis=1)[:, None], axis=0)
