"""Step control and convergence for a loop that alternates reweighting and parameter selection."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxsmooth.core.numerics.optimization.newton import Box

# Each is a squared step of the fit, in standard errors.
CONVERGENCE_TOLERANCE = 1e-15
SCAN_THRESHOLD = 1e-2
ROUNDING_THRESHOLD = 1e-6  # smaller steps that have stopped shrinking are rounding error
MAX_STALLS = 8
MAX_SCANS = 4
MAX_STEP = 100.0
MIN_DAMPING = 0.05


class DampingState(NamedTuple):
    """Damping and convergence state of the joint IRLS and smoothing-parameter iteration.

    Parameters that oscillate are damped, and other minima are sought only near convergence.
    """

    change: Array  # of the fit in the last pass
    previous_step: Array  # before damping
    damping: Array
    max_step: Array  # the bound on a step's infinity norm
    explore: Array  # whether the next search includes a grid search
    scan_count: Array
    verified: Array  # whether a grid search has found no better minimum
    min_change: Array
    stall_count: Array  # passes since `min_change`

    @classmethod
    def initialize(cls, size: int) -> "DampingState":
        false, zero, infinity = jnp.array(False), jnp.array(0), jnp.array(jnp.inf, float)
        steps = jnp.zeros(size), jnp.ones(()), jnp.full((), MAX_STEP)
        return cls(infinity, *steps, false, zero, false, infinity, zero)

    def compute_damped_step(
        self, x: Array, target: Array, box: Box, max_extrapolation: float
    ) -> tuple[Array, "DampingState"]:
        """Move x towards `target`, by Aitken's estimate of the limit of such steps.

        Each reversal lowers `max_step`, so that no cycle persists.
        """
        step = target - x
        length = jnp.max(jnp.abs(step), initial=0)
        ratio = step @ self.previous_step / (self.previous_step @ self.previous_step + 1e-30)
        max_damping = jnp.where(self.change < SCAN_THRESHOLD, max_extrapolation, 1)
        damping = jnp.clip(self.damping / (1 - jnp.minimum(ratio, 0.5)), MIN_DAMPING, max_damping)
        damping = jnp.where((self.change > 1) | self.explore, 1, damping)
        previous_length = self.damping * jnp.max(jnp.abs(self.previous_step), initial=0)
        # In one dimension a reversal brackets the root, so a limited step may shrink to 0.
        is_limited = (previous_length > 0.99 * self.max_step) | (self.damping <= MIN_DAMPING)
        min_bound = jnp.where((box.dimension_count == 1) & is_limited, 0, 0.05)
        reduced = jnp.maximum(previous_length / 2, min_bound)
        max_step = jnp.where(ratio < 0, reduced, 1.2 * self.max_step)
        max_step = jnp.where(self.explore, jnp.maximum(max_step, length), max_step)
        damping = jnp.minimum(damping, max_step / (length + 1e-100))
        x = jnp.where(damping == 1, target, jnp.clip(x + damping * step, *box))
        return x, self._replace(previous_step=step, damping=damping, max_step=max_step)

    def update_convergence(self, change: Array) -> tuple["DampingState", Array]:
        """The state after a pass that moved the fit by `change`, and whether it has converged."""
        is_close, scan_count = change < SCAN_THRESHOLD, self.scan_count + self.explore
        verified = self.verified | (self.explore & is_close) | (scan_count >= MAX_SCANS)
        progressed = (change < self.min_change) | ~self.verified | (change > ROUNDING_THRESHOLD)
        state = self._replace(
            change=change,
            explore=is_close & ~verified,
            scan_count=scan_count,
            verified=verified,
            min_change=jnp.where(progressed, change, self.min_change),
            stall_count=jnp.where(progressed, 0, self.stall_count + 1),
        )
        is_stationary = (change < CONVERGENCE_TOLERANCE) | (state.stall_count >= MAX_STALLS)
        return state, verified & is_stationary
