"""Draw the README's figure: python docs/mcycle.py"""

from pathlib import Path

import jaxsmooth as js

fit = js.fit("accel ~ s(times, k=20)", js.datasets.load("mcycle"))
ax = fit.bootstrap(10_000).plot()
ax.set(xlabel="Time after impact (ms)", ylabel="Head acceleration (g)")
ax.set_title("REML spline, with a 95% band from 10,000 bootstrap refits", loc="left", fontsize=11)
ax.figure.set_size_inches(7, 3.4)
ax.figure.savefig(Path(__file__).with_suffix(".png"), dpi=130)
