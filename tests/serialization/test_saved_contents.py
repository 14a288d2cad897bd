"""What a saved fit retains of the data, and the permissions and lifetime of its files."""

import os
import pickle
import stat
import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import jaxsmooth as js
from jaxsmooth.runtime.atomic_files import write_atomically

GROUPS = [*"abc" * 8, *["excluded-patient"] * 6]
ROW_LABELS = [f"{group}{row}" for row, group in enumerate(GROUPS)]
CONVERTERS = {
    "default": pd.Index,
    "categorical": pd.Categorical,
    "string": lambda labels: pd.array(labels, "string[pyarrow]"),
    "arrow": lambda labels: pd.arrays.ArrowExtensionArray(pa.array(labels)),
    "dictionary": lambda labels: pd.arrays.ArrowExtensionArray(
        pa.array(labels).dictionary_encode()
    ),
    "arrow categories": lambda labels: pd.Categorical(pd.array(labels, pd.ArrowDtype(pa.string()))),
}
POSIX_ONLY = pytest.mark.skipif(sys.platform == "win32", reason="POSIX permissions")


@pytest.mark.parametrize("selection", ["slice", "zero weights"])
@pytest.mark.parametrize("level_count", [1, 2])
@pytest.mark.parametrize("dtype", CONVERTERS)
def test_excluded_rows_are_absent_from_saved_bytes(dtype, level_count, selection, tmp_path):
    convert, rng = CONVERTERS[dtype], np.random.default_rng(6)
    index = pd.Index(convert(ROW_LABELS))
    if level_count == 2:
        index = pd.MultiIndex.from_arrays([pd.Categorical(GROUPS), index.array])
    data = pd.DataFrame({"y": rng.normal(size=30), "g": convert(GROUPS)}).set_axis(index)
    data.attrs["note"] = "excluded"
    rows, weights = (data.iloc[:24], None) if selection == "slice" else (data, np.arange(30) < 24)
    for fit in (
        js.fit("y ~ g", rows, weights=weights),
        js.ridge("y ~ g", rows, 1, weights=weights),
    ):
        fit.save(tmp_path / "fit")
        pickled = pickle.dumps(fit)
        for content in ((tmp_path / "fit").read_bytes(), pickled):
            assert b"excluded" not in content
            assert data["y"].to_numpy()[-1].tobytes() not in content
        for loaded in (js.load(tmp_path / "fit"), pickle.loads(pickled)):
            assert list(loaded.fitted.index) == list(index[:24])
            assert_allclose(loaded.predict(data.iloc[:24]), fit.fitted)


@POSIX_ONLY
@pytest.mark.parametrize("mode", [0o600, 0o640, 0o666, 0o400])
def test_overwriting_preserves_file_mode(mode, tmp_path):
    path = tmp_path / "fit"
    path.touch()
    path.chmod(mode)
    with write_atomically(path) as file:
        assert stat.S_IMODE(os.fstat(file.fileno()).st_mode) == mode
        file.write(b"new")
    assert stat.S_IMODE(path.stat().st_mode) == mode and path.read_bytes() == b"new"


@POSIX_ONLY
def test_new_file_respects_umask(tmp_path):
    (tmp_path / "reference").touch()
    with write_atomically(tmp_path / "fit"):
        pass
    assert (tmp_path / "fit").stat().st_mode == (tmp_path / "reference").stat().st_mode


def test_write_removes_stale_but_not_locked_temporary_files(tmp_path):
    path = tmp_path / "fit"
    script = """
import os, runpy, sys
with runpy.run_path(sys.argv[1])["write_atomically"](sys.argv[2]):
    os._exit(0)
"""
    module_path = sys.modules[write_atomically.__module__].__file__
    subprocess.run([sys.executable, "-c", script, module_path, path], check=True)
    assert len(list(tmp_path.glob(".*.partial"))) == 1
    with write_atomically(path) as outer:
        with write_atomically(path) as inner:
            inner.write(b"inner")
        outer.write(b"outer")
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"outer"
