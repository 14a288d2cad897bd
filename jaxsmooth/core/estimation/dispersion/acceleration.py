"""Anderson's (1965) acceleration of a fixed-point iteration."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxsmooth.core.numerics.linalg import invert_small

HISTORY_LENGTH = 5
REGULARIZATION = 1e-8
MAX_EXTRAPOLATION = 20.0  # the ratio of the correction's length to the plain step's


class AndersonHistory(NamedTuple):
    """The last plain steps and their end points, newest first. `length` of them are valid."""

    steps: Array
    targets: Array
    length: Array

    @classmethod
    def initialize(cls, size: int) -> "AndersonHistory":
        zeros = jnp.zeros((HISTORY_LENGTH, size))
        return cls(zeros, zeros, jnp.array(0))

    def extrapolate(
        self, x: Array, target: Array, metric: Array, should_restart: Array
    ) -> tuple[Array, "AndersonHistory"]:
        """The combination of `target` and earlier targets whose step is least in `metric`."""
        step, length = target - x, jnp.where(should_restart, 0, self.length)
        differences = (step - self.steps) * (jnp.arange(HISTORY_LENGTH) < length)[:, None]
        normal = differences @ metric @ differences.T
        normal += jnp.diag(REGULARIZATION * jnp.diag(normal))
        correction = invert_small(normal) @ (differences @ metric @ step) @ (target - self.targets)
        is_bounded = correction @ metric @ correction <= MAX_EXTRAPOLATION**2 * step @ metric @ step
        # A move against the step would converge to a saddle point of the likelihood.
        is_ascent = (step - correction) @ metric @ step > 0
        history = AndersonHistory(
            jnp.vstack([step, self.steps[:-1]]), jnp.vstack([target, self.targets[:-1]]), length + 1
        )
        return jnp.where(is_bounded & is_ascent, target - correction, target), history
