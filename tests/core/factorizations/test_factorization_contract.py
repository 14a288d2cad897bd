"""Every registered `Factorization` gives the results of dense NumPy algebra."""

from unittest.mock import patch

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxsmooth as js
from jaxsmooth.core.design.observations import Observations
from jaxsmooth.core.factorizations.base import FactorizationRequest
from jaxsmooth.core.factorizations.selector import FACTORIZATIONS
from jaxsmooth.fitting.columns import random_effects
from jaxsmooth.fitting.preparation import prepare_model

pytestmark = pytest.mark.usefixtures("x64")
N, GROUP_COUNT, LOG_LAM = 60, 6, np.array([-1.0])
RNG = np.random.default_rng(0)
DATA = {"x": RNG.uniform(size=N), "g": RNG.integers(0, GROUP_COUNT, N), "y": RNG.normal(size=N)}
ROWS = Observations(DATA["y"], RNG.uniform(0.5, 2, N), RNG.integers(0, 3, N) * 1.0)
REQUEST = FactorizationRequest(has_batched_weights=True, reference_log_lam=np.zeros(1))


def build_cases():
    """Each model, with its columns and the diagonal of its penalty at λ = 1."""
    smooth = js.fit("y ~ s(x, k=7)", DATA).model.working
    mixed = js.fit("y ~ x + (1 | g)", DATA).model.working
    mixed_columns = np.c_[mixed.design.to_matrix(), np.eye(GROUP_COUNT)[DATA["g"]]]
    yield smooth, smooth.design.to_matrix(), smooth.penalty.diagonals[0]
    yield mixed, mixed_columns, np.r_[0, 0, np.ones(GROUP_COUNT)]
    kinship = pd.DataFrame(np.eye(GROUP_COUNT) + 0.5)
    with patch.object(random_effects, "MIN_LARGE_COLUMNS", 1):
        related = prepare_model("y ~ x + (1 | g)", DATA, covariances={"g": kinship})[
            0
        ].build_model()
    yield related, related.design.to_matrix(), related.penalty.diagonals[0]


@pytest.mark.parametrize("factorization", FACTORIZATIONS)
def test_factorization_matches_dense_algebra(factorization):
    cases = [case for case in build_cases() if factorization.supports(case[0], REQUEST)]
    assert cases
    for model, columns, diagonal in cases:
        needs_leverage = factorization.supports(model, REQUEST._replace(needs_leverage=True))

        @jax.jit
        def evaluate(model, rows, needs_leverage=needs_leverage):
            prepared, is_deficient = factorization.prepare(model, rows.total_weights, REQUEST)
            # A second response must replace the first.
            factor = prepared.with_response(rows._replace(y=rows.y**2)).with_response(rows)
            variances = factor.build_variance_function()(LOG_LAM) if needs_leverage else None
            fitted = model.design.matvec(factor.compute_coefficients(LOG_LAM))
            return is_deficient, factor.summarize(LOG_LAM), fitted, variances

        is_deficient, terms, fitted, variances = evaluate(model, ROWS)
        penalty, weights = np.exp(LOG_LAM) * diagonal, ROWS.total_weights
        system = columns.T * weights @ columns + np.diag(penalty)
        coef = np.linalg.solve(system, columns.T @ (weights * ROWS.y))
        assert not is_deficient
        assert_allclose(fitted, columns @ coef, atol=1e-10)
        assert_allclose(terms.penalized_rss, weights @ (ROWS.y - fitted) ** 2 + penalty @ coef**2)
        logdet = np.linalg.slogdet(system)[1] - np.log(penalty[penalty > 0]).sum()
        assert_allclose(terms.logdet, logdet, rtol=1e-9)
        if needs_leverage:
            assert_allclose(variances, np.sum(columns @ np.linalg.inv(system) * columns, axis=1))
