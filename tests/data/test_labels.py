"""Labels in another representation at prediction, and near-duplicate levels at fit."""

import datetime
import pickle
import uuid
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxsmooth as js
from jaxsmooth.data.encoder import Encoder
from jaxsmooth.sklearn import AdditiveRegressor

pytestmark = pytest.mark.filterwarnings("error")
DAYS = pd.date_range("2021-03-27", periods=3)
ZONED_DAYS = DAYS.tz_localize("Europe/Berlin")
FRACTIONS = np.array([0.1, 1 / 3, 0.7])
UUIDS = [uuid.UUID(int=i << 127 | 0xABC + j) for i, j in [(0, 0), (0, 1), (1, 0)]]
EQUIVALENT_LABELS = {
    "leading zeros": (["007", "010", "120"], [7, 10, 120]),
    "floats": (["007", "010", "120"], [7.0, 10.0, 120.0]),
    "decimal text": (["0.10", "0.25", "1.50"], [0.1, 0.25, 1.5]),
    "long identifiers": ([str(2**60 + i) for i in range(3)], 2**60 + np.arange(3)),
    "float32": (FRACTIONS, FRACTIONS.astype(np.float32)),
    "nullable float32": (FRACTIONS, pd.array(FRACTIONS, "Float32")),
    "widened float32": (FRACTIONS, FRACTIONS.astype(np.float32).astype(float)),
    "rounding": ([0.1, 0.3, 0.6], [0.1, 0.1 + 0.2, 0.1 * 6]),
    "whitespace": (["a", "b", "c"], [" a", "b\u00a0", "c\t"]),
    "Unicode form": (["a", "b\u00e9", "\u015f"], ["a", "be\u0301", "s\u0327"]),
    "categorical": (["a", "b", "c"], pd.Categorical(["a ", "b ", "c "])),
    "bytes": (["a", "b", "c"], [b"a", b"b", b"c"]),
    "datetime text": (DAYS, DAYS.astype(str)),
    "zoned text": (ZONED_DAYS, ZONED_DAYS.astype(str)),
    "dates": (DAYS, DAYS.date),
    "date text": (DAYS.date, DAYS.astype(str)),
    "periods": (DAYS.to_period("D"), DAYS.astype(str)),
    "uuid": (UUIDS, [str(value) for value in UUIDS]),
}


def build_encoder(labels, terms="C(g) + s(x, by=C(g)) + (1 | g) + (1 | h:g)"):
    data = {"y": np.arange(len(labels)), "x": 0, "g": labels, "h": "u"}
    return Encoder.from_data(f"y ~ {terms}", data)[0]


def make_data(labels):
    rng, codes = np.random.default_rng(3), np.arange(48) % len(labels)
    y = 3 * rng.normal(size=len(labels))[codes] + rng.normal(size=48)
    return pd.DataFrame({"g": np.array(labels, object)[codes], "x": rng.normal(size=48), "y": y})


@pytest.mark.parametrize("direction", [1, -1])
@pytest.mark.parametrize("case", EQUIVALENT_LABELS)
def test_equivalent_labels_match_in_every_kind_of_term(case, direction):
    training_labels, new_labels = EQUIVALENT_LABELS[case][::direction]
    encoder = build_encoder(training_labels)
    expected, frame = (
        encoder.encode({"g": g, "h": "u", "x": 0}) for g in (training_labels, new_labels)
    )
    assert_array_equal(frame.fixed, expected.fixed)
    assert sorted(frame.smooths[0].by_codes) == [0, 1, 2]
    for random in frame.randoms:
        assert_array_equal(random.codes, expected.smooths[0].by_codes)


@pytest.mark.parametrize("terms", ["C(g)", "(1 | g)", "(1 | h:g)"])
@pytest.mark.parametrize(
    ("training_labels", "new_labels", "message"),
    [
        (["North", "South"], ["north"], "'north'.*'North'"),
        (["New York", "Rome"], ["New  York"], "'New  York'.*'New York'"),
        (["A1", "B1"], ["\uff211"], "'\uff211'.*'A1'"),
        (["007", "008"], ["7"], "'7'.*'007'"),
        (["007", "07"], [7], "7.*'007' and '07'"),
        ([2**24, 2**24 + 1], np.float32([2**24]), "16777216.0.*16777216 and 16777217"),
        ([2**53, 2**53 + 1], [2.0**53], "9007199254740992 and 9007199254740993"),
        (ZONED_DAYS, DAYS, "2021-03-27.*Berlin"),
    ],
)
def test_ambiguous_label_error_names_both_labels(terms, training_labels, new_labels, message):
    with pytest.raises(ValueError, match=message):
        build_encoder(training_labels, terms).encode({"g": new_labels, "h": "u"})


@pytest.mark.parametrize(
    ("training_labels", "new_labels"),
    [
        ([51.507351, 52.0], [51.507352]),
        ([2**60, 5], [str(2**60 + 1)]),
        (["a", "b"], ["c", "2021-13-45", "1e999", ""]),
        (pd.to_datetime(["2024-01-02", "2024-02-01"]), ["01/02/2024"]),
        (DAYS, [datetime.datetime(2021, 3, 27, 1)]),
    ],
)
def test_distinct_labels_stay_unseen(training_labels, new_labels):
    assert (
        build_encoder(training_labels, "(1 | g)").encode({"g": new_labels}).randoms[0].codes == -1
    ).all()


def test_prediction_warns_only_if_no_label_matches():
    data = make_data(["01", "02", "03", "04"])
    fit = js.fit("y ~ x + (1 | g)", data)
    assert_allclose(fit.predict(data.astype({"g": int})), fit.fitted)
    population = fit.predict({"x": [0.0]}, random=False)
    assert_allclose(fit.predict({"x": 0.0, "g": ["01", "site 1"]})[1:], population)
    assert np.isnan(fit.predict({"x": 0.0, "g": [None]})).all()
    with pytest.warns(UserWarning, match="No label of 'g'.*'site 1'.*'01'"):
        assert_allclose(fit.predict({"x": 0.0, "g": [None, "site 1"]})[1:], population)


FIT_FUNCTIONS = {
    "random": lambda data: js.fit("y ~ x + (1 | g)", data),
    "nested": lambda data: js.fit("y ~ x + (1 | h:g)", data.assign(h="u")),
    "fixed": lambda data: js.fit("y ~ C(g)", data),
    "by": lambda data: js.fit("y ~ s(x, by=C(g))", data),
    "ridge": lambda data: js.ridge("y ~ C(g)", data),
    "refit": lambda data: js.fit("y ~ x + (1 | g)", make_data(list("abcd"))).refit(data),
    "sklearn": lambda data: AdditiveRegressor().fit(data[["g"]], data["y"]),
}


@pytest.mark.parametrize("interface", FIT_FUNCTIONS)
@pytest.mark.parametrize(
    ("pair", "message"),
    [(["a", "a "], "'a' and 'a '"), (["\u00e9", "e\u0301"], r"'e\\u0301' and '\\xe9'")],
)
def test_levels_that_differ_by_whitespace_or_unicode_form_raise(interface, pair, message):
    with pytest.raises(ValueError, match=message):
        FIT_FUNCTIONS[interface](make_data([*pair, "b", "c"]))


def test_levels_that_differ_by_type_raise():
    with pytest.raises(ValueError, match="7 and '7'"):
        FIT_FUNCTIONS["random"](make_data([7, "7", 8, 9]))


@pytest.mark.parametrize("interface", FIT_FUNCTIONS)
def test_levels_that_differ_by_case_warn(interface):
    with pytest.raises(UserWarning, match="'Oslo' and 'oslo'.*case"):
        FIT_FUNCTIONS[interface](make_data(["Oslo", "oslo", "b", "c"]))


@pytest.mark.parametrize("label", ["low dose.", "low  dose", "\uff4cow dose", "low dose\u200b"])
def test_levels_that_differ_by_a_typing_artifact_warn(label):
    with pytest.raises(UserWarning, match="differ only by"):
        FIT_FUNCTIONS["random"](make_data(["low dose", label, "b", "c"]))


@pytest.mark.parametrize("label", ["", " ", " NA"])
def test_blank_level_warns(label):
    with pytest.raises(UserWarning, match=f"level '{label}'.*missing"):
        FIT_FUNCTIONS["random"](make_data([label, "a", "b", "c"]))


@pytest.mark.parametrize("labels", [["A+", "A-", "A*", "A"], ["1.1", "1.10", "11", "NA"]])
def test_similar_codes_are_distinct_levels_without_a_warning(labels):
    assert len(FIT_FUNCTIONS["random"](make_data(labels)).blup("g")) == 4


def test_case_warning_is_not_repeated_by_refit_or_load():
    data = make_data(["Oslo", "oslo", "b", "c"])
    with pytest.warns(UserWarning, match="case"):
        fit = FIT_FUNCTIONS["random"](data)
    for other in (fit.refit(data), pickle.loads(pickle.dumps(fit))):
        assert list(other.blup("g").index) == ["Oslo", "b", "c", "oslo"]
        assert_allclose(other.predict(data), fit.fitted)


def test_saved_fit_keeps_levels_that_differ_by_whitespace():
    """Version 0.1.0 wrote this fit of `y ~ x + (1 | g)` to `data`."""
    data = make_data(["a", "a ", "b", "b "])
    fit = js.load(Path(__file__).parents[1] / "saved" / "whitespace_levels.jaxsmooth")
    renamed = FIT_FUNCTIONS["random"](make_data(["a", "a2", "b", "b2"]))
    for other in (fit, fit.refit(data)):
        assert list(other.blup("g").index) == ["a", "a ", "b", "b "]
        assert_allclose(other.predict(data), renamed.fitted, atol=1e-6)


def test_saved_fit_keeps_unused_dictionary_entries_as_levels():
    """Version 0.1.0 fitted `y ~ x + (1 | g)` to `data`, with "b" in the dictionary of `g`."""
    data = make_data(list("acde"))
    fit = js.load(Path(__file__).parents[1] / "saved" / "unused_levels.jaxsmooth")
    expected = FIT_FUNCTIONS["random"](data).fitted
    for other in (fit, pickle.loads(pickle.dumps(fit))):
        assert list(other.blup("g").index) == list("abcde")
        assert_allclose(other.fitted, expected, atol=1e-5)
        assert_allclose(other.predict(data), expected, atol=1e-5)
