"""Default basis sizes, overlapping smooths, and a smooth's random coefficients."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxsmooth as js
from jaxsmooth.data.encoder import Encoder
from jaxsmooth.fitting.columns.design_spec import DesignSpec

AIR = pd.read_csv(Path(__file__).parents[1] / "reference" / "data" / "airquality.csv")


@pytest.mark.parametrize(("distinct", "expected"), [(4, 4), (7, 7), (24, 10), (36, 11), (500, 37)])
def test_default_size_is_at_least_ten_or_the_distinct_count(distinct, expected):
    x = np.tile(np.arange(distinct), 3)
    truncated = max(min(distinct // 4, 35), 2) + 2
    for bs, size in {
        "cr": expected,
        "ps": expected,
        "cc": expected - 1,
        "trunc": truncated,
    }.items():
        spec = DesignSpec.from_data(*Encoder.from_data(f'y ~ s(x, bs="{bs}")', {"x": x, "y": x}))
        assert spec.size == size


def test_default_sizes_shrink_until_the_rows_determine_the_coefficients():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.uniform(size=(20, 3)), columns=["a", "b", "c"])
    truth = np.sin(3 * data["a"]) + data["b"]
    fit = js.fit("y ~ s(a) + s(b) + s(c)", data.assign(y=rng.normal(truth, 0.1)))
    assert len(fit.coef) == 19 and fit.edf < 12 and fit.status in ("converged", "boundary")
    assert np.sqrt(np.mean((fit.fitted - truth) ** 2)) < 0.1


def test_aliased_smooth_test_controls_type_one_error():
    """The shared smooth's bias must not be attributed to a level's smooth."""
    x, levels = np.linspace(0, 1, 120), np.tile(["a", "b"], 60)
    responses = np.random.default_rng(0).normal(np.cos(7 * x), 0.2, (300, 120))
    fits = (
        js.fit("y ~ f + s(x, k=8) + s(x, by=f, k=8)", {"x": x, "f": levels, "y": y})
        for y in responses
    )
    p_values = np.array([fit.terms["p_value"]["s(x):f[b]"] for fit in fits])
    assert p_values.min() > 1e-3 and np.mean(p_values < 0.05) < 0.05
    bump = np.exp(-50 * (x - 0.5) ** 2) * (levels == "b")
    fit = js.fit(
        "y ~ f + s(x, k=8) + s(x, by=f, k=8)", {"x": x, "f": levels, "y": responses[0] + bump}
    )
    assert fit.terms["p_value"].iloc[1:].min() < 1e-4


def test_side_constraints_ignore_row_order_and_units():
    """A full grid makes columns tie in the pivoted QR factorization."""
    a, b = np.meshgrid(np.arange(9.0), np.arange(9.0))
    data = pd.DataFrame({"a": a.ravel(), "b": b.ravel()})
    data["y"] = np.random.default_rng(0).normal(np.sin(data["a"] * data["b"] / 12), 0.2)
    formula = "y ~ s(a, k=5) + s(b, k=5) + te(a, b)"
    expected = js.fit(formula, data)
    for seed in range(5):
        changed = data.assign(a=data["a"] * 1e-9, b=data["b"] + 1e9)
        fit = js.fit(formula, changed.sample(frac=1, random_state=seed))
        assert_allclose(fit.fitted.sort_index(), expected.fitted, atol=1e-6)
        assert_allclose(fit.terms["p_value"], expected.terms["p_value"], rtol=1e-3)


@pytest.mark.parametrize(
    ("formula", "row_count", "deleted_count"),
    [
        ("Ozone ~ s(Wind, k=5) + s(Temp, k=5) + te(Wind, Temp)", 111, 8),
        ("Ozone ~ s(Wind, k=5) + s(Temp, k=5) + te(Wind, Temp)", 30, 2),
        ('Ozone ~ s(Wind, bs="trunc") + te(Wind, Temp)', 111, 1),
        ("Ozone ~ s(Wind, k=4) + te(Wind, Temp, Day, k=4)", 111, 3),
    ],
)
def test_side_constraints_keep_the_model_space(formula, row_count, deleted_count):
    def build_design(formula):
        encoder, frame = Encoder.from_data(formula, AIR[:row_count])
        return DesignSpec.from_data(encoder, frame).build_design(frame).to_matrix()

    design = build_design(formula)
    parts = [build_design(f"Ozone ~ {term}")[:, 1:] for term in formula[8:].split(" + ")]
    columns = np.hstack(parts)
    assert design.shape[1] == 1 + columns.shape[1] - deleted_count
    assert_allclose(design @ np.linalg.lstsq(design, columns)[0], columns, atol=1e-8)


@pytest.mark.parametrize("name", ["u", "u1", "x"])
def test_blup_of_a_truncated_basis_has_only_the_knots_coefficients(name):
    data = AIR.rename(columns={"Wind": name})
    fit = js.fit(f'Ozone ~ s({name}, bs="trunc", degree=2, n_knots=4)', data)
    assert list(fit.blup().index) == [f"s({name}).u{knot}" for knot in range(1, 5)]
    assert_allclose(fit.blup(se=True), fit.se.iloc[-4:])


def test_blup_separates_labels_that_share_a_prefix():
    data = AIR.rename(columns={"Temp": "w", "Day": "w.1x"})
    fit = js.fit("Ozone ~ s(Wind, k=4, by=w) + s(Wind, k=4, by=w.1x)", data)
    assert list(fit.blup("s(Wind):w").index) == [f"s(Wind):w.{i}" for i in range(1, 5)]
