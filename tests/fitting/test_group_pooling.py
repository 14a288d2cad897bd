"""Groups are pooled only where their weighted cross-products are equal."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from jaxsmooth.data.encoder import Encoder
from jaxsmooth.fitting.columns.design_spec import DesignSpec
from jaxsmooth.fitting.model_builder import ModelBuilder
from jaxsmooth.sklearn import AdditiveRegressor


def test_sample_weight_with_random_effects_equals_repeated_rows():
    rng, group = np.random.default_rng(3), np.repeat(np.arange(32), 3)
    data = pd.DataFrame({"t": np.tile([0.0, 1.0, 2.0], 32), "g": group})
    y, counts = rng.normal(data["t"] + rng.normal(size=32)[group]), rng.integers(1, 3, 96)
    repeats = np.repeat(np.arange(96), counts)
    expected = AdditiveRegressor("t + (1 | g)").fit(data.iloc[repeats], y[repeats])
    model = AdditiveRegressor("t + (1 | g)").fit(data, y, sample_weight=counts)
    assert_allclose(model.lam_, expected.lam_, rtol=1e-6)
    assert_allclose(model.predict(data), expected.predict(data), atol=1e-7)


@pytest.mark.parametrize(
    ("term", "first", "second"),
    [
        ("t || g", [1e9, -1e9, 0], [1e9, -1e9]),  # only the group sizes differ
        ("t || g", [1e-9, -1e-9], [2e-9, -2e-9]),  # only the slope's sums of squares
        ("t | g", [1, 2], [-1, -2]),  # only the off-diagonal entries
    ],
)
def test_groups_with_unequal_cross_products_are_not_pooled(term, first, second):
    groups = [first, second] * 16
    data = {"t": np.concatenate(groups), "g": np.repeat(np.arange(32), [len(t) for t in groups])}
    encoder, frame = Encoder.from_data(f"y ~ ({term})", data | {"y": data["t"]})
    builder = ModelBuilder(encoder, frame, DesignSpec.from_data(encoder, frame))
    assert list(builder.compute_group_class_codes().codes) == [0, 1] * 16
