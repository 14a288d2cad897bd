"""Each notebook runs in this process, to share compiled programs, and its claims hold."""

import io
import json
from pathlib import Path

import jax
import numpy as np
import pytest
from matplotlib import pyplot

NOTEBOOK_DIRECTORY = Path(__file__).parents[1] / "notebooks"


def check_spline_as_mixed_model(sigma, sigma_u, blup, gcv, **_):
    assert (sigma / sigma_u) ** 2 == pytest.approx(blup.lam.iloc[0])
    assert (blup.mse < gcv.mse) == (blup.edf > gcv.edf)


def check_robust_ridge(moves, **_):
    assert moves["robust"].abs().max() < 1e-5
    assert moves["ridge"].abs().max() > 1


def check_gradients(derivative, difference, degrees, fit, **_):
    assert derivative == pytest.approx(difference, rel=1e-5)
    assert fit["edf"] < degrees < fit["edf"] + 1


def check_bootstrap_and_coverage(performance, boot, fit, **_):
    coverage = performance.set_index(["early_noise", "estimand"])["coverage"]
    np.testing.assert_allclose(coverage[25.0], 0.95, atol=0.025)
    assert coverage[2.0, "early"] == 1
    assert boot.interval({"times": [8]})["se"][0] < 0.6 * fit.interval({"times": [8]})["se"][0]


def check_additive_mixed_models(predicted, **_):
    known_group_width, new_group_width = predicted["upper"] - predicted["lower"]
    assert new_group_width > 2 * known_group_width


def check_anova_and_contrasts(term_tests, nitrogen_pairs, slope_test, differences, **_):
    np.testing.assert_allclose(term_tests["den_df"], [10, 45, 45], rtol=1e-4)
    assert (term_tests["p_value"] < 0.05).tolist() == [False, True, False]
    assert (nitrogen_pairs["p_value"] < 0.05).tolist() == [True] * 5 + [False]
    assert slope_test["p_value"].iloc[1] < 1e-6
    delay = 25 * (np.arange(10) - 5).clip(0)
    assert ((differences["lower"] < delay) & (delay < differences["upper"])).all()


@pytest.mark.parametrize(
    "path", sorted(NOTEBOOK_DIRECTORY.glob("*.ipynb")), ids=lambda path: path.stem
)
def test_notebook_runs_and_supports_its_claims(path):
    cells = json.loads(path.read_text(encoding="utf-8"))["cells"]
    namespace = {}
    try:
        for cell in (cell for cell in cells if cell["cell_type"] == "code"):
            assert not cell["outputs"], "clear the outputs before committing"
            exec(compile("".join(cell["source"]), f"{path.name}:{cell['id']}", "exec"), namespace)
            for number in pyplot.get_fignums():
                pyplot.figure(number).savefig(io.BytesIO(), format="raw", dpi=30)
            pyplot.close("all")
        globals()["check_" + path.stem.partition("_")[2]](**namespace)
    finally:
        jax.config.update("jax_enable_x64", False)
