"""A long fit shows a clock, and a short one prints nothing."""

import time

import numpy as np

from jaxsmooth.fitting import progress
from jaxsmooth.fitting.preparation import prepare_model


def test_clock_appears_only_after_the_delay(monkeypatch, capsys):
    index = np.arange(4000)
    data = {"y": np.sin(index), "a": index % 512, "b": index % 301}
    model = prepare_model("y ~ (1 | a) + (1 | b)", data)[0].build_model()
    with progress.show_progress(model):
        pass
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0.0)
    output, deadline = "", time.monotonic() + 30
    with progress.show_progress(model):
        while not output and time.monotonic() < deadline:
            time.sleep(0.01)
            output = capsys.readouterr().err
    assert "Fitting 814 columns" in output
