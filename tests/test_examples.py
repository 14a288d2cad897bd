"""Each script in examples/ produces its documented result."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.optimize import lsq_linear

pytestmark = pytest.mark.usefixtures("x64")


def run_example(name):
    return SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[1] / "examples" / name)))


def test_learned_knots_concentrate_at_peak():
    result = run_example("learn_knots.py")
    assert result.errors[-1] < result.errors[0] / 4
    assert np.sum(np.abs(result.knots - 0.7) < 0.2) >= 5


def test_network_error_reaches_noise_level():
    result = run_example("network_through_spline.py")
    assert result.errors[-1] < 1.5 * result.NOISE_SD < result.errors[0] / 2


def test_custom_objective_reaches_constrained_minimum():
    result = run_example("custom_objective.py")
    design, penalty = np.asarray(result.model.design), np.asarray(result.model.penalties[0])
    values, vectors = np.linalg.eigh(penalty)
    stacked, cumulative_sum = np.vstack([design, (vectors * values.clip(0) ** 0.5).T]), np.tri(20)
    bounds = np.append(-np.inf, np.zeros(19)), np.inf
    increments = lsq_linear(stacked @ cumulative_sum, np.pad(result.y, (0, 20)), bounds, "bvls").x

    assert (increments[1:] == 0).any(), "the constraint should be active"
    assert np.diff(result.curve).min() > -1e-14  # rounding error where the curve is constant
    np.testing.assert_allclose(result.curve, design @ cumulative_sum @ increments, atol=1e-3)


def test_numpyro_model_separates_noise_from_measurement_error():
    pytest.importorskip("numpyro")
    result = run_example("numpyro_model.py")
    assert abs(result.sigma - 0.1) < 0.04 < result.fit.sigma - 0.1
