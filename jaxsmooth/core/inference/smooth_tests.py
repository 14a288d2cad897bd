"""Tests that a smooth component is zero. Each returns its rank, χ² statistic and p-value.

The default is the Wald test of Wood (2013), Biometrika 100, 221-228. A fully penalized component,
such as a cyclic one, uses the variance-component test of Wood (2013), Biometrika 100, 1005-1010.
"""

import numpy as np

from jaxsmooth.core.inference.inverses import whiten_block
from jaxsmooth.core.numerics.distributions import compute_weighted_chi_square_tail
from jaxsmooth.core.numerics.namespaces import (
    MIN_EIGENVALUE_GAP,
    decompose_symmetric,
    get_namespace,
)
from jaxsmooth.core.numerics.pytrees import AnyArray

SmoothTest = tuple[AnyArray, AnyArray, AnyArray]


def run_wald_test(
    variances: AnyArray, squares: AnyArray, rank: AnyArray, residual_df: AnyArray
) -> SmoothTest:
    """The curve's values against a pseudo-inverse of their covariance, of fractional `rank`.

    `variances` and `squares` are those of `Inverse.decompose_curve`, with the scale divided out.
    """
    xp, indices = get_namespace(variances, squares, rank), np.arange(len(variances))
    is_kept = variances > 1e-14 * xp.abs(variances[0])
    squares, rank = squares * is_kept, xp.minimum(xp.maximum(rank, 1), is_kept.sum())
    integer_rank = xp.floor(rank)
    fraction, following = rank - integer_rank, squares @ (indices == integer_rank)
    statistic = squares @ (indices < integer_rank) + fraction * following
    # The basis of components with equal variances is arbitrary, so their squares are averaged.
    last_variance = variances @ (indices == integer_rank - 1)
    is_last = xp.abs(variances - last_variance) <= MIN_EIGENVALUE_GAP * last_variance
    last = squares @ is_last / xp.maximum(is_last.sum(), 1)
    cross = xp.sqrt(2 * fraction * (1 - fraction) * last * following + 1e-200)
    larger = (1 + fraction + xp.sqrt(1 - fraction**2)) / 2
    weights = xp.stack([1.0, larger, 1 + fraction - larger])
    multiplicities = xp.stack([xp.maximum(integer_rank - 1, 0), 1.0, 1.0])
    # An eigenvector's sign is arbitrary, and with it the cross term's.
    statistics = statistic + cross * np.array([1, -1])
    tails = compute_weighted_chi_square_tail(statistics, weights, residual_df, multiplicities)
    return rank, statistic, tails.mean()


def run_variance_test(
    inverse: AnyArray, gram: AnyArray, columns: AnyArray, coefs: AnyArray, residual_df: AnyArray
) -> SmoothTest:
    """β'V⁻¹β for the Bayesian covariance V, against its frequentist null distribution.

    `inverse` is A⁻¹, `gram` is C'WC net of any random effects, and `coefs` is β/√scale.
    """
    whitening = whiten_block(inverse, columns)[1] * (columns >= 0)
    statistic, transform = ((whitening @ coefs[columns]) ** 2).sum(), whitening @ inverse[columns]
    weights = decompose_symmetric(transform @ gram @ transform.T)[0]
    rank = 1.0 * (weights > 1e-13 * weights[-1]).sum()
    return rank, statistic, compute_weighted_chi_square_tail(statistic, weights, residual_df)
