import numpy as np
import pandas as pd
import pytest

from jaxsmooth import datasets

# dim() and the mean of the response, from R.
EXPECTED = {
    "cbpp": ((56, 4), "incidence", 99 / 56),
    "longley": ((16, 7), "Employed", 65.317),
    "mcycle": ((133, 2), "accel", -25.545865),
    "oats": ((72, 4), "yield", 103.972222),
    "sleepstudy": ((180, 3), "Reaction", 298.507892),
    "stackloss": ((21, 4), "stack.loss", 368 / 21),
}


@pytest.mark.parametrize("name", datasets.names())
def test_dataset_matches_r_and_cites_source(name):
    shape, response, mean = EXPECTED[name]
    frame = datasets.load(name)
    assert frame.shape == shape
    np.testing.assert_allclose(frame[response].mean(), mean, rtol=1e-7)
    assert "From the R package" in datasets.source(name)


@pytest.mark.parametrize(
    ("name", "column"), [("sleepstudy", "Subject"), ("cbpp", "herd"), ("cbpp", "period")]
)
def test_factor_columns_are_categorical(name, column):
    assert isinstance(datasets.load(name)[column].dtype, pd.CategoricalDtype)


@pytest.mark.parametrize("function", [datasets.load, datasets.source])
def test_unknown_name_error_lists_choices(function):
    with pytest.raises(ValueError, match="'motorcycle'.*mcycle"):
        function("motorcycle")
