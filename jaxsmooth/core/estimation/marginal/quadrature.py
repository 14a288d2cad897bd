"""Gauss–Hermite rules, and sums over a range of their nodes that is known only at run time."""

from collections.abc import Callable
from itertools import product
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.polynomial.hermite_e import hermegauss

from jaxsmooth.core.estimation.marginal.batching import is_true_in_batch
from jaxsmooth.core.numerics.derivatives import PyTree
from jaxsmooth.core.numerics.pytrees import AnyArray

# From some inputs and a node z, the log of each group's integrand over its value at z = 0.
LogIntegrand = Callable[[PyTree, Array], Array]


class Quadrature(NamedTuple):
    """The nodes from `start` to `stop` of a table of rules. An empty range is Laplace's method.

    Σ exp(log_weights)·f(nodes) approximates ∫ f(z) dz / (2π)^(q/2).
    """

    nodes: AnyArray  # (K, q)
    log_weights: AnyArray  # (K,)
    start: AnyArray
    stop: AnyArray

    @classmethod
    def from_point_counts(cls, point_counts: tuple[int, ...], dimension: int) -> "Quadrature":
        """A table of product rules, each with that many points on each axis."""
        rules = [np.column_stack(hermegauss(count)) for count in point_counts]
        table = np.array([row for rule in rules for row in product(rule, repeat=dimension)])
        nodes, weights = table[:, :, 0], table[:, :, 1] / np.sqrt(2 * np.pi)
        log_weights = np.sum(np.log(weights) + nodes**2 / 2, axis=1)
        return cls(jnp.asarray(nodes), jnp.asarray(log_weights), 0, len(nodes))

    def sum_log_integrals(
        self, integrand: LogIntegrand, inputs: PyTree, multiplicities: Array
    ) -> Array:
        """Σ multiplicities·log(integral) over the groups, differentiable to any order."""

        def integrate() -> Array:
            @jax.checkpoint
            def add_node(index: Array, totals: Array) -> Array:
                return totals + self._compute_terms(integrand, inputs, index)

            totals = lax.fori_loop(0, len(self.nodes), add_node, jnp.zeros_like(multiplicities))
            return multiplicities @ jnp.log(totals)

        # Without the checkpoint, the branch that is not taken would allocate its residuals.
        @jax.checkpoint
        def integrate_if_needed() -> Array:
            return lax.cond(is_true_in_batch(is_used), integrate, lambda: jnp.zeros(()))

        is_used = jnp.asarray(self.stop > self.start)
        return jnp.where(is_used, integrate_if_needed(), 0)

    def linearize_log_integrals(
        self, integrand: LogIntegrand, inputs: PyTree, multiplicities: Array
    ) -> Array:
        """`sum_log_integrals` over the range alone, with first derivatives in `inputs` only."""
        constants, multiplicities = lax.stop_gradient((inputs, multiplicities))

        def add_node(index: Array, totals: Array) -> Array:
            return totals + self._compute_terms(integrand, constants, index)

        totals = lax.fori_loop(self.start, self.stop, add_node, jnp.zeros_like(multiplicities))
        totals = jnp.where(self.stop > self.start, totals, 1)

        def add_gradient(index: Array, gradient: PyTree) -> PyTree:
            _, pullback = jax.vjp(lambda x: self._compute_terms(integrand, x, index), constants)
            return jax.tree.map(jnp.add, gradient, *pullback(multiplicities / totals))

        zeros = jax.tree.map(jnp.zeros_like, constants)
        gradient = lax.fori_loop(self.start, self.stop, add_gradient, zeros)
        changes = jax.tree.map(lambda g, x, c: jnp.sum(g * (x - c)), gradient, inputs, constants)
        return sum(jax.tree.leaves(changes), multiplicities @ jnp.log(totals))

    def _compute_terms(self, integrand: LogIntegrand, inputs: PyTree, index: Array) -> Array:
        """The integrand is largest at z = 0, so no term overflows."""
        return jnp.exp(self.log_weights[index] + integrand(inputs, self.nodes[index]))
