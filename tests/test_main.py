"""`python -m jaxsmooth`."""

import re
import runpy


def test_demo_prints_both_methods_and_timing(capsys):
    runpy.run_module("jaxsmooth", run_name="__main__")
    text = capsys.readouterr().out
    assert re.search(r"^mse +460\.41\d +468\.26\d$", text, re.MULTILINE)
    assert re.search(r"10,000 wild bootstrap refits.* [\d,]+ fits per second\nCompiling", text)
    assert re.search(r"least squares +ridge +M-estimate +robust ridge", text)
    assert re.search(r"^coef\[Intercept\] +-39\.9197 +\S+ +-41\.1716", text, re.MULTILINE)
    assert text.isascii()  # a Windows console may support only ASCII
