"""The file format: round trips, and the rejection of invalid files."""

import datetime
import decimal
import hashlib
import io
import json
import pickle
import uuid
import zipfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

from jaxsmooth.data.encoder import Encoder
from jaxsmooth.serialization.encoder_state import dump_encoder, load_encoder
from jaxsmooth.serialization.storage import Saved, load

TIMES = pd.date_range("2021-03-27", periods=3, name="day")
MIXED = [
    *(1, 2**70, "a", "\udc80", 2.5, None, pd.NA, pd.NaT, b"\x00", (1, "b"), True, np.float32(1.5)),
    *(decimal.Decimal("1.10"), uuid.UUID(int=5), TIMES[0], TIMES[0].tz_localize("Asia/Tokyo")),
    *(datetime.date(2020, 1, 2), datetime.datetime(2020, 1, 2, 3), datetime.time(4, 5)),
    *(datetime.timedelta(1, 2, 3), pd.Timedelta(5), pd.Period("2020Q1"), pd.Interval(0, 1)),
    *(np.datetime64("2020-01-01"), np.timedelta64(3, "h"), np.uint64(2**63), slice(1, 3)),
]
COLUMNS = {
    "float32": np.array([1, np.nan, np.inf], np.float32),
    "nullable": pd.array([2**60 + 1, None, 3], "Int64"),
    "boolean": pd.array([True, None, False]),
    "Float32": pd.array([1.5, None, 3], "Float32"),
    "arrow": pd.array([1, None, 3], "int16[pyarrow]"),
    "arrow text": pd.array(["a", None, "ş"], pd.ArrowDtype(pa.string())),
    "arrow time": pd.array(TIMES.tz_localize("UTC"), "timestamp[ms, tz=UTC][pyarrow]"),
    "categorical": pd.Categorical(["b", None, "a"], ["z", "b", "a"], ordered=True),
    "cut": pd.cut([1, 5, 9], 2),
    "naive": pd.DatetimeIndex([TIMES[0], None, TIMES[1]]).as_unit("s"),
    "zoned": TIMES.tz_localize("Europe/Istanbul").as_unit("ns"),
    "utc": TIMES.tz_localize("UTC"),
    "offset": TIMES.tz_localize("+05:30"),
    "timedelta": pd.to_timedelta([1, None, 3], unit="ms"),
    "period": pd.period_range("2020-01", periods=3, freq="M"),
    "str": pd.array(["a", None, "<NA>"], "str"),
    "string": pd.array(["a", None, ""], "string"),
    "python string": pd.array(["a", None, ""], "string[python]"),
    "text objects": pd.Series(["a", "b", "c"], dtype=object),
    "mixed": pd.Series([1, "1", None], dtype=object),
    "sparse": pd.arrays.SparseArray([0, 0, 2]),
}
INDEXES = [
    pd.RangeIndex(10, 4, -2, name="row"),
    pd.Index([5, 5, 1]),
    pd.Index([(1, 2), (3,), "a"], tupleize_cols=False),
    TIMES,
    TIMES.tz_localize("Europe/Berlin"),
    pd.date_range("2020-01-01", periods=3, freq="MS"),
    pd.MultiIndex.from_arrays([["a", "a", None], TIMES], names=["g", None]),
    *(pd.Index(COLUMNS[name]) for name in ("nullable", "cut", "period", "arrow", "timedelta")),
]


class SavedValue(Saved, kind="test box"):
    def __init__(self, content):
        self.content = content

    def _dump_state(self):
        return {"content": self.content}

    @classmethod
    def _load_state(cls, state):
        return cls(state["content"])


@pytest.fixture
def path(tmp_path):
    SavedValue({"text": "y ~ x", "values": np.arange(5.0)}).save(tmp_path / "box")
    return tmp_path / "box"


def round_trip(content, path):
    SavedValue(content).save(path)
    return load(path).content


def rewrite_member(path, name, transform, *, update_checksum=False):
    with zipfile.ZipFile(path) as archive:
        members = {member: archive.read(member) for member in archive.namelist()}
    members[name] = transform(members[name])
    if update_checksum:
        header = json.loads(members["header.json"])
        header["sha256"][name] = hashlib.sha256(members[name]).hexdigest()
        members["header.json"] = json.dumps(header)
    with zipfile.ZipFile(path, "w") as archive:
        for member, content in members.items():
            archive.writestr(member, content)


def test_scalars_and_containers_preserve_types(path):
    content = {0: MIXED, ("a", 1): [[], (), {}], "list": ["array", 0], None: [np.nan, -np.inf]}
    assert repr(round_trip(content, path)) == repr(content)


def test_arrays_and_nested_results_round_trip(path):
    arrays = [np.eye(3, dtype=np.int8)[::2].T, np.array(2.5), np.empty((0, 3)), np.array(["ab"])]
    arrays.append(np.array([["a", 1], [None, 2.5]], object))
    for actual, expected in zip(
        round_trip([SavedValue(a) for a in arrays], path), arrays, strict=True
    ):
        assert_array_equal(actual.content, expected, strict=True)


@pytest.mark.parametrize("index", INDEXES, ids=lambda index: type(index).__name__)
def test_frames_round_trip(index, path):
    frame = pd.DataFrame(COLUMNS).set_axis(index)
    duplicate_columns = frame.iloc[:, :3].set_axis([0, "a", "a"], axis=1)
    frames = [frame, frame[:0], frame[[]], duplicate_columns]
    *actual, series = round_trip([*frames, frame["text objects"]], path)
    for loaded, expected in zip(actual, frames, strict=True):
        pd.testing.assert_frame_equal(loaded, expected, check_exact=True, check_index_type=True)
    pd.testing.assert_series_equal(series, frame["text objects"])


def test_loaded_encoder_produces_same_arrays(path):
    data = pd.DataFrame({"y": [1.0, 2, 4], "x": [1, 2, 5], "t": TIMES, "g": COLUMNS["cut"]})
    encoder, frame = Encoder.from_data("y ~ poly(x, 2) + scale(t) + g + (1 | g:x)", data)
    new = load_encoder(round_trip(dump_encoder(encoder), path)).encode(data[1:])
    assert_array_equal(new.fixed, frame.fixed[1:])
    assert_array_equal(new.randoms[0].codes, frame.randoms[0].codes[1:])


def test_results_pickle():
    assert pickle.loads(pickle.dumps(SavedValue([SavedValue(3)]))).content[0].content == 3


def test_every_truncation_raises(path):
    original = path.read_bytes()
    for size in range(0, len(original), 7):
        path.write_bytes(original[:size])
        with pytest.raises(ValueError, match="truncated"):
            load(path)


def test_bit_flip_raises_or_leaves_result_unchanged(path):
    original = path.read_bytes()
    error_count = 0
    for position in range(len(original)):
        corrupted = bytearray(original)
        corrupted[position] ^= 1 << position % 8
        path.write_bytes(corrupted)
        try:
            content = load(path).content
        except ValueError as error:
            assert "Cannot load" in str(error)
            error_count += 1
        else:
            assert content["text"] == "y ~ x" and list(content["values"]) == [0, 1, 2, 3, 4]
    assert error_count > len(original) / 2


@pytest.mark.parametrize(
    ("name", "old", "new", "update_checksum", "message"),
    [
        ("state.json", b"y ~ x", b"y ~ z", False, "state.json was altered"),
        ("0.npy", b"<f8", b"<i8", False, "0.npy was altered"),
        ("header.json", b'"format": 2', b'"format": 3', False, "newer jaxsmooth"),
        ("state.json", b"test box", b"forest", True, "holds a 'forest'"),
        ("state.json", b'"array"', b'"eval"', True, "not valid"),
    ],
)
def test_edited_files_raise(path, name, old, new, update_checksum, message):
    rewrite_member(
        path, name, lambda content: content.replace(old, new), update_checksum=update_checksum
    )
    with pytest.raises(ValueError, match=message):
        load(path)


def test_pickles_are_never_read(path):
    buffer = io.BytesIO()
    np.save(buffer, np.array([{}]), allow_pickle=True)
    rewrite_member(path, "0.npy", lambda _: buffer.getvalue(), update_checksum=True)
    with pytest.raises(ValueError, match="Object arrays cannot be loaded"):
        load(path)
    path.write_bytes(pickle.dumps(SavedValue(1)))
    with pytest.raises(ValueError, match="not a file saved by jaxsmooth"):
        load(path)


def test_failed_save_preserves_existing_file(path, monkeypatch):
    def raise_interrupt(*args, **options):
        raise KeyboardInterrupt

    before = path.read_bytes()
    with pytest.raises(TypeError, match="Cannot save the function"):
        SavedValue(raise_interrupt).save(path)
    monkeypatch.setattr(np, "save", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        SavedValue(np.ones(3)).save(path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]
