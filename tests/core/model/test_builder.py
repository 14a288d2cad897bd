"""`build_model` on traced columns: equal to the host's model, and differentiable."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from jaxsmooth import core
from jaxsmooth.core.model.builder import build_model
from jaxsmooth.core.model.spec import SmoothInput
from jaxsmooth.data.encoder import Encoder
from jaxsmooth.fitting.columns.design_spec import DesignSpec, get_model_columns
from jaxsmooth.fitting.model_builder import ModelBuilder

ROWS = np.arange(120)
rng = np.random.default_rng(0)
DATA = pd.DataFrame(rng.uniform(size=(len(ROWS), 3)), columns=["x", "z", "w"])
DATA = DATA.assign(g=ROWS % 12, h=ROWS % 5, f=np.where(ROWS < 50, "a", "b"))
DATA["y"] = rng.normal(np.sin(6 * DATA["x"]) + DATA["z"], 0.2)


def make_builder(formula, data=DATA):
    encoder, frame = Encoder.from_data(formula, data)
    return ModelBuilder(encoder, frame, DesignSpec.from_data(encoder, frame))


@pytest.mark.parametrize(
    "formula",
    [
        "y ~ z + s(x, k=6) + offset(w)",
        "y ~ f + s(x, k=5, by=f) + s(z, k=5, by=w) + te(z, w, k=3)",
        "y ~ x + (1 + x | g) + (0 + z | g) + (1 + w | h)",
    ],
)
def test_traced_model_equals_host_model(x64, formula):
    builder = make_builder(formula)

    def densify(model):
        groups, band = model.design.groups, model.band
        return (
            model.design.to_matrix(),
            groups and groups.get_sparse_rows(),
            band and (band.design.to_matrix(), band.penalty, band.to_working),
            model.penalty,
            model.reparameterization,
            model.offset,
            model.may_interpolate,
        )

    build = jax.jit(lambda spec, columns: densify(build_model(spec, columns)))
    actual = build(builder.build_complete_spec(), get_model_columns(builder.table))
    expected = densify(builder.build_complete_model())
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-12), actual, expected)


def test_fit_gradient_in_a_predictor_matches_finite_differences(x64):
    builder = make_builder("y ~ z + s(x, k=6)")
    spec, columns = builder.build_complete_spec(), get_model_columns(builder.table)

    @jax.jit
    @jax.value_and_grad
    def compute_loss(x):
        model = build_model(spec, columns._replace(smooths=(SmoothInput((x,)),)))
        solution = core.solve(core.Model.from_working_model(model), builder.table.y)
        return solution.fitted @ np.cos(ROWS) + solution.edf

    x, step = DATA["x"].to_numpy(), 1e-5 * np.sin(ROWS**2)
    difference = (compute_loss(x + step)[0] - compute_loss(x - step)[0]) / 2
    assert_allclose(compute_loss(x)[1] @ step, difference, rtol=1e-5)


def test_intercept_of_a_large_model_takes_one_byte_per_row():
    row_count = 200_000
    design = make_builder("y ~ 1", {"y": np.arange(row_count) % 7.0}).build_model().design
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(design)) == row_count
    assert_allclose(design.to_matrix(), 1)
