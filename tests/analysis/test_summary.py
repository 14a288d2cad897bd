"""Summaries as text and as HTML."""

from xml.etree import ElementTree

import numpy as np
import pandas as pd

from jaxsmooth.analysis.summary import Summary


def test_text_is_aligned_and_rounded():
    table = pd.DataFrame(
        {"estimate": [1234567.89, -0.000012345678], "p": [1e-20, np.nan], "n": [3, 40]},
        index=["Intercept", "x"],
    )
    tables = {"Terms": table, "Empty": table[:0]}
    summary = Summary("A fit", {"rows": 133, "sigma": np.float64(22.123456)}, tables, ["A note."])
    assert repr(summary) == str(summary)
    assert str(summary).splitlines() == [
        "A fit",
        "=====",
        "rows   133",
        "sigma  22.123",
        "",
        "Terms",
        "              estimate      p   n",
        "Intercept      1234568  1e-20   3",
        "x          -1.2346e-05         40",
        "",
        "A note.",
    ]


def test_long_tables_report_the_omitted_row_count():
    summary = Summary("", {}, {"Groups": pd.DataFrame({"effect": np.arange(1060)})})
    assert str(summary).endswith("... 1,000 more")
    assert "... 1,000 more" in summary._repr_html_()
    assert len(summary.tables["Groups"]) == 1060


def test_html_escapes_markup_and_math_delimiters():
    name = r"<script>&$x$\(y\)"
    table = pd.DataFrame({name: [name]}, pd.Index([name], name=name))
    page = Summary(name, {name: name}, {name: table}, [name])._repr_html_()
    root = ElementTree.fromstring(page)
    assert "".join(root.itertext()).count(name) == 9
    assert root.find(".//script") is None
    assert {"tex2jax_ignore", "mathjax_ignore"} <= set(root.get("class").split())
    assert all(text in "$\\" or not set(text) & set("$\\") for text in root.itertext())
