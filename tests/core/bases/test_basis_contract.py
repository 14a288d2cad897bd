"""The `Basis` contract, for every registered class and for one that is not a spline."""

import pickle
from dataclasses import dataclass

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxsmooth as js
from jaxsmooth import core
from jaxsmooth.core.bases.base import Basis, BasisOptions
from jaxsmooth.core.bases.registry import BASES, load_basis
from jaxsmooth.core.design.blocks import DenseBlock

rng = np.random.default_rng(0)
X = rng.uniform(1, 3, 90)
Y = np.sin(np.pi * X) + 0.2 * rng.normal(size=len(X))
POINTS, STEP = np.linspace(1.11, 2.87, 9), 1e-6


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class PolynomialBasis(Basis):
    """Eight powers of x, standardized by the first and last knots, with a ridge penalty."""

    knots: np.ndarray

    name = "polynomial"
    size = 8
    interior = slice(2, None)
    local_coefficients = np.eye(8)[None]
    coefficient_map = np.eye(8)
    penalty_roots = (np.eye(8)[2:],)
    null_space = np.eye(8, 2)

    @classmethod
    def check_options(cls, options):
        cls.resolve_degree(options.degree)

    @classmethod
    def resolve_degree(cls, degree):
        if degree is not None:
            raise ValueError("degree is not supported")

    @classmethod
    def get_requested_size(cls, options):
        return cls.size

    @classmethod
    def from_data(cls, options, x, min_default_k):
        return cls(np.array([x.min(), x.max()]))

    @classmethod
    def from_knots(cls, knots, degree, x):
        return cls(knots)

    def build_block(self, x, deriv=0):
        width = self.knots[-1] - self.knots[0]
        z = (2 * x - self.knots[0] - self.knots[-1]) / width
        derivatives = np.linalg.matrix_power(np.diag(np.arange(1.0, 8), 1), deriv)
        powers = z.__array_namespace__().stack([z**power for power in range(8)], axis=1)
        return DenseBlock(powers @ derivatives * (2 / width) ** deriv)


@pytest.fixture(params=[*BASES.values(), PolynomialBasis], ids=lambda cls: cls.name)
def basis(request, monkeypatch):
    monkeypatch.setitem(BASES, request.param.name, request.param)
    return request.param.from_data(BasisOptions("s(x)", "x", k=8), X, min_default_k=10)


def compute_penalty(basis):
    return sum(root.T @ root for root in basis.penalty_roots)


def test_null_space_is_unpenalized_and_interior_is_penalized(basis):
    penalty = compute_penalty(basis)
    assert_allclose(penalty @ basis.null_space, 0, atol=1e-12 * np.abs(penalty).max())
    assert_allclose(basis.evaluate(POINTS) @ basis.null_space[:, 0], 1)
    interior = penalty[basis.interior, basis.interior]
    assert np.linalg.matrix_rank(interior) == len(interior) == basis.size - basis.nullity
    assert np.linalg.matrix_rank(basis.coefficient_map) == basis.size


def test_band_width_bounds_the_gram_matrix_and_the_penalty(basis):
    columns = basis.evaluate(X)
    width = basis.size if basis.band_width is None else basis.band_width
    for matrix in (columns.T @ columns, compute_penalty(basis)):
        assert_allclose(np.tril(matrix, -width - 1), 0, atol=1e-12 * np.abs(matrix).max())


@pytest.mark.parametrize("deriv", [1, 2])
def test_derivatives_match_finite_differences(basis, deriv):
    upper, lower = (basis.evaluate(POINTS + step, deriv - 1) for step in (STEP, -STEP))
    assert_allclose(basis.evaluate(POINTS, deriv), (upper - lower) / (2 * STEP), atol=1e-6)


def test_gradients_in_x_and_fields_match_finite_differences_under_jit(x64, basis):
    coefficients = np.cos(np.arange(basis.size) ** 2)

    def compute_loss(basis, x):
        roughness = coefficients @ compute_penalty(basis) @ coefficients
        return ((basis.evaluate(x) @ coefficients) ** 2).sum() + roughness / 1000

    value, gradients = jax.jit(jax.value_and_grad(compute_loss, (0, 1)))(basis, POINTS)
    assert_allclose(value, compute_loss(basis, POINTS), rtol=1e-12)
    leaves, structure = jax.tree.flatten((basis, POINTS))
    for index, gradient in enumerate(jax.tree.leaves(gradients)):
        direction, losses = np.sin(1.0 + np.arange(gradient.size)).reshape(gradient.shape), []
        for step in (STEP, -STEP):
            shifted = [
                leaf + step * direction if i == index else leaf for i, leaf in enumerate(leaves)
            ]
            losses.append(compute_loss(*structure.unflatten(shifted)))
        assert_allclose(
            np.vdot(gradient, direction), (losses[0] - losses[1]) / (2 * STEP), rtol=1e-6
        )


def test_state_round_trips(basis):
    restored = load_basis(basis.to_state())
    assert type(restored) is type(basis)
    assert_array_equal(restored.evaluate(POINTS), basis.evaluate(POINTS))


def test_unsupported_degree_raises(x64, basis):
    with pytest.raises(ValueError, match="degree"):
        js.fit(f'y ~ s(x, bs="{basis.name}", degree=99)', {"x": X, "y": Y})
    with pytest.raises(ValueError, match="degree"):
        core.smooth(X, Y, basis.knots.ravel(), bs=basis.name, degree=99)


def solve_penalized_least_squares(basis, lam):
    columns, roots = basis.evaluate(X), basis.penalty_roots
    gram = columns.T @ columns + np.tensordot(np.ravel(lam), [root.T @ root for root in roots], 1)
    return columns @ np.linalg.solve(gram, columns.T @ Y)


def test_formula_fit_solves_penalized_least_squares_and_round_trips(basis, tmp_path):
    count = len(basis.penalty_roots)
    lam = None if count == 1 else 0.1 ** np.arange(count)  # some selected λ would be infinite
    fit = js.fit(f'y ~ s(x, bs="{basis.name}", k=8)', {"x": X, "y": Y}, lam=lam)
    assert fit.status == "converged"
    assert_allclose(fit.fitted, solve_penalized_least_squares(basis, fit.lam), atol=1e-9)
    fit.save(tmp_path / "fit")
    for restored in (js.load(tmp_path / "fit"), pickle.loads(pickle.dumps(fit))):
        assert_array_equal(restored.predict({"x": POINTS}), fit.predict({"x": POINTS}))


def test_core_smooth_solves_penalized_least_squares(x64, basis):
    if len(basis.penalty_roots) > 1:
        with pytest.raises(ValueError, match="penalties"):
            core.smooth(X, Y, basis.knots.ravel(), bs=basis.name)
        return
    solution = core.smooth(X, Y, basis.knots.ravel(), bs=basis.name, log_lam=-3.0)
    expected = type(basis).from_knots(basis.knots.ravel(), None, X)
    expected = jax.tree.map(np.asarray, expected)
    assert_allclose(solution.fitted, solve_penalized_least_squares(expected, np.exp(-3)), atol=1e-9)
