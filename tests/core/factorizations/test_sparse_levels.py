"""The elimination of nested and crossed factors gives the results of dense NumPy algebra."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from jaxsmooth.core.design import sparsity
from jaxsmooth.core.design.observations import Observations
from jaxsmooth.core.factorizations.dense import build_dense_factorization
from jaxsmooth.data.encoder import Encoder
from jaxsmooth.fitting.columns.design_spec import DesignSpec
from jaxsmooth.fitting.model_builder import ModelBuilder

pytestmark = pytest.mark.usefixtures("x64")
ROW_COUNT = 300
# Each formula, with its number of parents and of terms in the table.
CASES = {
    "y ~ x + (1 | top) + (1 | leaf) + (1 | middle)": (2, 0),
    "y ~ s(x, k=5) + (x | leaf) + (1 | rater) + (z | item)": (0, 2),
    "y ~ x + (x | middle) + (z || leaf) + (1 | top) + (z | item)": (2, 1),
}


def generate_data():
    rng = np.random.default_rng(0)
    leaf = rng.permutation(ROW_COUNT) % 60
    middle = np.r_[np.arange(14), rng.integers(0, 14, 46)][leaf]
    x, y, z = rng.normal(size=(3, ROW_COUNT))
    factors = {"rater": rng.integers(0, 9, ROW_COUNT), "item": rng.integers(0, 6, ROW_COUNT)}
    nested = {"leaf": leaf, "middle": middle, "top": middle // 3}
    return pd.DataFrame({"x": x, "y": y, "z": z} | factors | nested)


def to_matrix(design):
    codes, values = design.groups.get_sparse_rows()
    groups = np.eye(design.groups.cell_count)[codes][:, :, None] * values[:, None]
    return np.c_[design.to_matrix(), groups.reshape(design.n, -1)]


def build_prior(model, params):
    """The block-diagonal precision of all columns, from the relative covariance factors."""
    size = len(model.null_selector)
    factor = np.asarray(model.random.apply_factor(params, jax.numpy.eye(size)))
    diagonal = model.penalty.compute_total(np.exp(params[: model.penalty_count]))[1]
    group_factor = model.random.apply_group_factor(params, np.eye(model.design.groups.width)).T
    groups = np.kron(
        np.eye(model.design.groups.cell_count), np.linalg.inv(group_factor @ group_factor.T)
    )
    prior = np.zeros((size + len(groups),) * 2)
    prior[:size, :size] = np.linalg.inv(factor).T @ np.diag(diagonal) @ np.linalg.inv(factor)
    prior[size:, size:] = groups
    return prior


@pytest.mark.parametrize("formula", CASES)
def test_sparse_elimination_matches_dense_algebra(formula, monkeypatch):
    monkeypatch.setattr(sparsity, "MIN_SPARSE_COLUMNS", 1)
    monkeypatch.setattr(sparsity, "PAIR_COST", 0)
    data, rng = generate_data(), np.random.default_rng(1)
    encoder, frame = Encoder.from_data(formula, data)
    builder = ModelBuilder(encoder, frame, DesignSpec.from_data(encoder, frame))
    model, fixed_count = builder.build_model(), builder.spec.size
    pattern = model.design.sparsity
    assert (len(pattern.parent_blocks), len(pattern.table_blocks)) == CASES[formula]
    params = rng.uniform(0.5, 1.5, model.penalty_count + model.random.theta_count)
    rows = Observations(frame.y, rng.uniform(0.5, 2, ROW_COUNT), np.ones(ROW_COUNT))
    # Shuffled columns break the nesting, and combine levels that no fitted row does.
    new = data.apply(lambda column: rng.permutation(column.to_numpy()))[:40].copy()
    new.loc[:5, "leaf"], new.loc[4:9, "middle"], new.loc[8:12, "item"] = -1, -1, -1
    new_design = builder.build_design(encoder.encode(new))

    @jax.jit
    def evaluate(model, new_design):
        factor, _ = build_dense_factorization(model, rows)
        inverse, uncentered = factor.compute_inverse(params), jax.numpy.zeros(builder.size)
        conditional = build_dense_factorization(model, rows, uncentered)[0]
        terms, compute_effects = conditional.solve_random_effects(params)
        forms = [design.compute_quadratic_forms(inverse) for design in (model.design, new_design)]
        leading = model.design.multiply_leading_columns(inverse, fixed_count)
        full = factor.summarize(params), factor.compute_coefficients(params)
        return full, (terms, compute_effects()), forms, leading

    full, conditional, forms, leading = evaluate(model, new_design)
    columns, prior = to_matrix(model.design), build_prior(model, params)
    system = columns.T * rows.weights @ columns + prior
    for (terms, coefs), first in [(full, 0), (conditional, fixed_count)]:
        expected = np.zeros(len(system))
        rhs = columns.T @ (rows.weights * rows.y)
        expected[first:] = np.linalg.solve(system[first:, first:], rhs[first:])
        assert_allclose(np.r_[coefs.dense, coefs.groups.ravel()], expected, atol=1e-10)
        assert_allclose(terms.penalized_rss, rows.weights @ rows.y**2 - expected @ rhs)
        penalized = first + np.flatnonzero(np.diag(prior)[first:])
        prior_logdet = np.linalg.slogdet(prior[np.ix_(penalized, penalized)])[1]
        assert_allclose(terms.logdet, np.linalg.slogdet(system[first:, first:])[1] - prior_logdet)
    inverse = np.linalg.inv(system)
    for actual, matrix in zip(forms, [columns, to_matrix(new_design)], strict=True):
        assert_allclose(actual, np.sum(matrix @ inverse * matrix, axis=1))
    assert_allclose(leading, columns @ inverse[:, :fixed_count], atol=1e-12)
