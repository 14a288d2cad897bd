"""Random terms with three or more effects for each level, against a dense likelihood."""

import numpy as np
import pandas as pd
import pytest

import jaxsmooth as js


@pytest.mark.parametrize(("slopes", "other"), [("abcde", ""), ("ab", " + (1 | item)")])
def test_likelihood_and_errors_match_a_dense_evaluation(slopes, other):
    rng, n, q = np.random.default_rng(0), 1600, len(slopes) + 1
    data = pd.DataFrame(rng.normal(size=(n, q - 1)), columns=list(slopes))
    columns, g, item = np.c_[np.ones(n), data], np.arange(n) % 160, rng.integers(140, size=n)
    y = np.sum(columns * rng.normal(size=(160, q))[g], axis=1) + rng.normal(size=n)
    data = data.assign(g=g, item=item, y=y + rng.normal(size=140)[item])
    fit = js.fit(f"y ~ 1 + ({' + '.join(slopes)} | g){other}", data, "ml")

    factor = np.zeros((q, q))
    factor.T[np.triu_indices(q)] = fit.theta
    covariance = np.eye(n) + (g[:, None] == g) * (columns @ factor @ (columns @ factor).T)
    covariance += (item[:, None] == item) * np.sum(1 / fit.lam)
    covariance *= fit.sigma**2
    errors = data.y.to_numpy() - fit.coef.iloc[0]
    solved = np.linalg.solve(covariance, np.c_[errors, np.ones(n)])
    loglik = -(np.linalg.slogdet(2 * np.pi * covariance)[1] + errors @ solved[:, 0]) / 2
    assert fit.status == "converged"
    assert fit.loglik == pytest.approx(loglik, abs=1e-6)
    assert fit.se.iloc[0] == pytest.approx(solved[:, 1].sum() ** -0.5)
    assert fit.leverage.sum() == pytest.approx(fit.edf)
