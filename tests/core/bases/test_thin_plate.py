"""The thin plate basis, its truncated eigendecomposition and its subsample of knots."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxsmooth.core.bases import knot_selection, thin_plate
from jaxsmooth.core.bases.base import BasisOptions
from jaxsmooth.core.bases.eigenpairs import compute_dominant_eigenpairs
from jaxsmooth.core.bases.thin_plate import ThinPlateBasis

LATTICE = np.stack(np.meshgrid(*[np.arange(50.0)] * 2), -1).reshape(-1, 2)


def build_basis(points, k):
    options = BasisOptions("s", "x", k, other_variables=("z", "v")[: points.shape[1] - 1])
    return ThinPlateBasis.from_columns(options, tuple(points.T), 10)


def evaluate_basis(basis, points, variable=0, deriv=0):
    return basis.build_partial_block(tuple(points.T), variable, deriv).values


def compute_projection(points, k, y):
    columns = evaluate_basis(build_basis(points, k), points)
    return columns @ np.linalg.lstsq(columns, y)[0]


def test_lanczos_matches_the_full_decomposition():
    x = np.random.default_rng(0).uniform(size=(300, 3))
    matrix = np.linalg.norm(x[:, None] - x, axis=2) ** 3
    values, vectors = compute_dominant_eigenpairs(matrix, 20)
    assert_allclose(values, sorted(np.linalg.eigvalsh(matrix), key=abs)[:-21:-1], rtol=1e-10)
    assert_allclose(matrix @ vectors / values, vectors, atol=1e-7)


@pytest.mark.parametrize("k", range(8, 14))
def test_rounding_does_not_select_among_tied_eigenvectors(k):
    points = LATTICE[(LATTICE < 12).all(axis=1)] / 7
    y = np.sin(points @ [3, 5])
    assert_allclose(
        compute_projection(points + 0.1, k, y), compute_projection(points, k, y), atol=1e-5
    )


@pytest.mark.parametrize(("variable_count", "deriv"), [(2, 1), (3, 1), (3, 2)])
def test_partial_derivatives_match_finite_differences(variable_count, deriv):
    points, new = np.random.default_rng(0).uniform(size=(2, 40, variable_count))
    basis, step = build_basis(points, 15), 1e-6 * np.eye(variable_count)[1]
    upper, lower = (evaluate_basis(basis, new + shift, 1, deriv - 1) for shift in (step, -step))
    assert_allclose(evaluate_basis(basis, new, 1, deriv), (upper - lower) / 2e-6, atol=1e-6)


def test_traced_evaluation_in_chunks_matches_numpy(x64, monkeypatch):
    monkeypatch.setattr(thin_plate, "TRACED_CHUNK_ENTRIES", 300)
    points = np.random.default_rng(0).uniform(size=(40, 2))
    basis = build_basis(points, 10)
    assert_allclose(
        jax.jit(evaluate_basis)(basis, points), evaluate_basis(basis, points), atol=1e-10
    )


def test_subsample_depends_on_neither_units_nor_row_order():
    shuffled = np.random.default_rng(0).permutation(LATTICE)
    expected, expected_weights = knot_selection.select_knots(
        knot_selection.find_distinct_rows(LATTICE), 30
    )
    knots, weights = knot_selection.select_knots(
        knot_selection.find_distinct_rows(shuffled / 7 + 1e3), 30
    )
    assert 200 <= len(knots) < 300
    assert_allclose((knots - 1e3) * 7, expected, atol=1e-9)
    assert_array_equal(weights, expected_weights)


@pytest.mark.parametrize("variable_count", [1, 2, 3])
def test_subsample_approximates_the_basis_of_all_points(variable_count, monkeypatch):
    points = np.random.default_rng(0).lognormal(0, 0.5, (2100, variable_count))
    y = np.sin(2 * points.mean(axis=1))
    subsampled = compute_projection(points, 30, y)
    monkeypatch.setattr(knot_selection, "MAX_DISTINCT_POINTS", len(points))
    assert np.std(y - subsampled) < 1.2 * np.std(y - compute_projection(points, 30, y))
