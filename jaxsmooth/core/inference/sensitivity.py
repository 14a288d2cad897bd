"""How a mixed model's estimates depend on its variance parameters, by the delta method."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsmooth.core.design.design_matrix import Coefficients, Gram
from jaxsmooth.core.factorizations.dense import DenseFactorization
from jaxsmooth.core.factorizations.diagonal import DiagonalFactorization
from jaxsmooth.core.inference.layout import TermLayout
from jaxsmooth.core.inference.variance_coordinates import (
    VarianceCoordinates,
    compute_principal_axes,
    differentiate_on_stencil,
)
from jaxsmooth.core.numerics.derivatives import PyTree
from jaxsmooth.core.numerics.namespaces import (
    compute_whitening_matrix,
    get_namespace,
    map_leading_axis,
)
from jaxsmooth.core.numerics.pytrees import AnyArray

MIN_CURVATURE = 1e-4


class ConditionalFit(NamedTuple):
    """The fit at one value of the variance parameters."""

    coefs: Coefficients
    inverse: Gram
    scale: AnyArray
    factor_entries: AnyArray


# From points (K, D), the gradients (K, D) of minus the log-likelihood, and the stacked fits.
PointEvaluator = Callable[[AnyArray], tuple[AnyArray, ConditionalFit]]


def evaluate_points(
    compute_negative_loglik: Callable[[Array], Array],
    factorize: Callable[[Array], DenseFactorization | DiagonalFactorization],
    coordinates: VarianceCoordinates,
    points: Array,
) -> tuple[Array, ConditionalFit]:
    """A `PointEvaluator`, given the likelihood and the factorization at each point."""

    def evaluate_point(x: Array) -> tuple[Array, ConditionalFit]:
        params, factor = coordinates.to_parameters(x), factorize(x)
        return jax.grad(compute_negative_loglik)(x), ConditionalFit(
            factor.compute_coefficients(params),
            factor.compute_inverse(params),
            jnp.asarray(coordinates.compute_scale(x)),
            coordinates.compute_factor_entries(x),
        )

    return lax.map(evaluate_point, points)


class Sensitivity(NamedTuple):
    """Fits near the estimated variances of the random terms and the noise. The smooths' are fixed.

    Attributes:
        fits: The fits at the points of a stencil in d coordinates, stacked.
        axes: (d, f): the principal axes of the estimated coordinates, each one standard error long.
        random_shrinkage: (p,): diag(A⁻¹SA⁻¹) for the random effects' penalty S.
        net_gram: (p, p): C'WC net of the random effects, if a test needs it.
    """

    fits: ConditionalFit
    axes: AnyArray
    random_shrinkage: AnyArray
    net_gram: AnyArray

    @classmethod
    def from_evaluator(
        cls,
        evaluate: PointEvaluator,
        coordinates: VarianceCoordinates,
        layout: TermLayout,
    ) -> "Sensitivity":
        xp, center, size = get_namespace(coordinates), coordinates.center, layout.size
        start, stop = len(layout.diagonals), len(coordinates.units)
        points = stencil = coordinates.build_stencil(start)
        if needs_gram := any(layout.uses_variance_test):
            points = xp.vstack([stencil, coordinates.unsmoothed])
        results, net_gram = evaluate(points), None
        if needs_gram:  # it is A − S, which suffers cancellation unless λ is small
            mask, log_lam = layout.column_mask, coordinates.to_parameters(points[-1])[:start]
            inverse = results[1].inverse.dense[-1, :size, :size] * mask * mask[:, None]
            root = compute_whitening_matrix(inverse + xp.diag(1 - mask)) * mask
            net_gram = root.T @ root - xp.diag(xp.exp(log_lam) @ layout.diagonals)
        gradients, fits = jax.tree.map(lambda values: values[: len(stencil)], results)

        free = slice(layout.known_count - start, None)
        hessian = differentiate_on_stencil(gradients[:, start:])[free, free]
        axes = np.eye(len(center) - start)[:, free] @ compute_principal_axes(hessian, MIN_CURVATURE)
        # Multiplying S by exp(−t) moves each of the random terms' coordinates x by t·tanh(x)/2.
        diagonals = xp.diagonal(fits.inverse.dense, axis1=1, axis2=2)[:, :size]
        derivatives = differentiate_on_stencil(diagonals)[: stop - start]
        return cls(fits, axes, xp.tanh(center[start:stop]) / 2 @ derivatives, net_gram)

    def differentiate(self, function: Callable[[ConditionalFit], PyTree]) -> tuple[PyTree, PyTree]:
        """The value of `function` at the estimate, and its derivatives (f, ...) along `axes`."""
        xp, values = get_namespace(self.fits), map_leading_axis(function, self.fits)
        return jax.tree.map(lambda leaf: leaf.mean(axis=0), values), jax.tree.map(
            lambda leaf: xp.tensordot(self.axes, differentiate_on_stencil(leaf), (0, 0)), values
        )
