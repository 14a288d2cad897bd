"""Files of every released format load, and reproduce the outputs recorded with them."""

import io
import json
import pickle
from pathlib import Path

import pandas as pd
import pytest
from numpy.testing import assert_allclose
from saved.make import compute_outputs, make_data

import jaxsmooth as js
from jaxsmooth.serialization import schema
from jaxsmooth.serialization.schema import FORMAT
from jaxsmooth.serialization.storage import restore_result

SAMPLE_DIRECTORY = Path(__file__).parents[1] / "saved"
PATHS = sorted([*SAMPLE_DIRECTORY.glob("*/*.jaxsmooth"), *SAMPLE_DIRECTORY.glob("*/*.pickle")])


def load_sample(path):
    if path.suffix == ".pickle" and pd.__version__.startswith("2."):
        pytest.skip("pandas 2 cannot unpickle the objects of pandas 3")
    return pickle.loads(path.read_bytes()) if path.suffix == ".pickle" else js.load(path)


@pytest.mark.parametrize("path", PATHS, ids=lambda path: f"{path.parent.name}-{path.name}")
def test_saved_file_reproduces_recorded_outputs(path):
    result = load_sample(path)
    if path.suffix == ".pickle":  # a migrated result must survive being saved in the current format
        result = pickle.loads(pickle.dumps(result))
    outputs = compute_outputs(result)
    for key, expected in json.loads(path.with_suffix(".json").read_text()).items():
        assert_allclose(outputs[key], expected, rtol=1e-7, atol=1e-9, err_msg=key)


@pytest.mark.parametrize("format_number", range(1, FORMAT + 1))
def test_each_format_has_sample_of_every_kind(format_number):
    kinds = {
        type(js.load(path)) for path in SAMPLE_DIRECTORY.glob(f"format-{format_number}/*.jaxsmooth")
    }
    added = {js.CrossValidation, js.ManyFits} if format_number >= 2 else set()
    assert kinds == {js.Fit, js.RidgeFit, js.Bootstrap, js.Jackknife, js.Study} | added


@pytest.mark.parametrize("name", ["dot", "booleans", "binomial"])
@pytest.mark.parametrize("format_number", range(1, FORMAT + 1))
def test_loaded_fit_with_array_weights_requires_them_in_refit(format_number, name):
    boot = js.load(SAMPLE_DIRECTORY / f"format-{format_number}" / f"{name}.jaxsmooth")
    with pytest.raises(ValueError, match="Pass weights="):
        boot.fit.refit(make_data())
    assert_allclose(boot.fit.refit(boot.sample(2)).coef, boot.coef.iloc[2], rtol=1e-6)


@pytest.mark.parametrize("name", ["poisson-mixed", "huber"])
def test_format_1_fit_keeps_its_estimator_in_a_refit(name):
    fit = js.load(SAMPLE_DIRECTORY / "format-1" / f"{name}.jaxsmooth")
    current = js.load(SAMPLE_DIRECTORY / f"format-{FORMAT}" / f"{name}.jaxsmooth")
    refit = fit.refit(fit._fitted_model.frame.frame)
    assert_allclose(refit.coef, fit.coef, rtol=1e-6)
    assert refit.coef.to_numpy() != pytest.approx(current.coef.to_numpy(), rel=1e-4)


@pytest.mark.parametrize("name", ["mixed", "ridge", "bootstrap", "jackknife"])
def test_current_state_has_the_keys_of_the_committed_samples(name):
    def list_keys(state):
        if isinstance(state, dict):
            return {key: list_keys(value) for key, value in state.items()}
        return None

    class StateUnpickler(pickle.Unpickler):
        def find_class(self, module, name):
            if name == "restore_result":
                return lambda _, kind, state: state
            return super().find_class(module, name)

    path = SAMPLE_DIRECTORY / f"format-{FORMAT}" / f"{name}.pickle"
    current = StateUnpickler(io.BytesIO(pickle.dumps(load_sample(path)))).load()
    assert list_keys(current) == list_keys(StateUnpickler(io.BytesIO(path.read_bytes())).load())
    assert set(current.get("records", ())) <= schema.REPLICATE_KEYS
    assert set(current.get("record", schema.RIDGE_RECORD_KEYS)) == schema.RIDGE_RECORD_KEYS


def test_pickle_from_a_newer_format_raises():
    function, (format_number, *arguments) = js.load(
        SAMPLE_DIRECTORY / "format-1" / "study.jaxsmooth"
    ).__reduce__()
    assert (function, format_number) == (restore_result, FORMAT)
    with pytest.raises(ValueError, match="newer jaxsmooth"):
        function(FORMAT + 1, *arguments)
