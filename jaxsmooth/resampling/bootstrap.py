"""Refits on the samples of a resampling scheme."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
from jax.tree_util import Partial

from jaxsmooth import batch
from jaxsmooth.batch.random import make_key_data
from jaxsmooth.batch.sizes import check_count
from jaxsmooth.core.numerics.status import Status
from jaxsmooth.fitting.protocols import FittedModel
from jaxsmooth.resampling import samples
from jaxsmooth.resampling.jackknife import MAX_GROUPS, JackknifeRefits
from jaxsmooth.resampling.plan import ResamplingPlan
from jaxsmooth.resampling.replicates import Refits, refit_all
from jaxsmooth.runtime.compilation import compile_function
from jaxsmooth.runtime.settings import use_serial_blas

_draw_sample = compile_function(batch.sample)


@dataclass(eq=False)
class BootstrapRefits(Refits):
    plan: ResamplingPlan
    seed: int

    @classmethod
    def run(
        cls,
        model: FittedModel,
        replicates: int,
        scheme: str | None,
        seed: int,
        scheme_options: dict[str, Any],
        **options: Any,
    ) -> Self:
        count, key = check_count("replicates", replicates), make_key_data(seed)
        with use_serial_blas():
            replication = model.build_replication()
            plan = ResamplingPlan.from_arguments(replication, scheme, **scheme_options)
            sampler = Partial(batch.sample, key, plan.build_scheme(replication))
        records = refit_all(replication, sampler, count, **options)
        refits = cls(model, replication, records, plan, int(seed))
        advice = "Their rows hold NaN; see .status."
        if (records["status"] == Status.RANK_DEFICIENT).any():
            advice += " The wild, parametric and stratified schemes can keep every factor level."
        refits.warn_of_failures(advice, stacklevel=4)
        return refits

    @cached_property
    def sampler(self) -> Partial:
        """Maps a replicate's index to its padded response and counts."""
        scheme = self.plan.build_scheme(self.replication)
        return Partial(batch.sample, make_key_data(self.seed), scheme)

    @cached_property
    def jackknife(self) -> JackknifeRefits:
        """For BCa: it omits the units that the scheme treats as independent."""
        units = self.plan.get_independent_units(self.model.frame.n)
        return JackknifeRefits.run(self.model, self.replication, units, MAX_GROUPS)

    def draw_sample(self, i: int) -> list[np.ndarray]:
        """Replicate i's response and counts, each (n,)."""
        key, scheme = self.sampler.args
        padded = _draw_sample(key, scheme, np.int64(self.normalize_index(i)))
        return [np.array(values)[: self.model.frame.n] for values in padded]

    def build_sample(self, i: int) -> pd.DataFrame:
        y, counts = self.draw_sample(i)
        if self.plan.name == "bayesian":
            return samples.build_reweighted_rows(self.replication, counts)
        return samples.build_repeated_rows(self.replication, self.model.encoder.formula, y, counts)
