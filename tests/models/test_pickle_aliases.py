"""Pickles of format 1 load although their classes have moved to other modules."""

import json
import pickle

import pandas as pd
import pytest
from numpy.testing import assert_allclose
from saved.make_aliases import DIRECTORY, OUTPUTS


@pytest.mark.skipif(pd.__version__.startswith("2."), reason="the samples contain pandas 3 objects")
@pytest.mark.parametrize("name", OUTPUTS)
def test_pickle_reproduces_recorded_outputs(name):
    loaded = pickle.loads((DIRECTORY / f"{name}.pickle").read_bytes())
    expected = json.loads((DIRECTORY / "outputs.json").read_text())[name]
    for result in (loaded, pickle.loads(pickle.dumps(loaded))):
        assert_allclose(OUTPUTS[name](result), expected, rtol=1e-7, atol=1e-9)
