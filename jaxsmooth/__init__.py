"""Penalized splines, mixed models and robust ridge regression on JAX."""

from importlib import import_module
from types import ModuleType

from jaxsmooth import batch, core, datasets
from jaxsmooth.models.bootstrap import Bootstrap
from jaxsmooth.models.comparison import anova, compare
from jaxsmooth.models.cross_validation import CrossValidation
from jaxsmooth.models.fit import Fit, fit
from jaxsmooth.models.jackknife import Jackknife
from jaxsmooth.models.many_fits import ManyFits, fit_many
from jaxsmooth.models.ridge import RidgeFit, ridge
from jaxsmooth.models.specification import Specification, SpecificationFit, specify
from jaxsmooth.models.study import Study, simulate
from jaxsmooth.serialization.storage import load

__all__ = [
    "Bootstrap",
    "CrossValidation",
    "Fit",
    "Jackknife",
    "ManyFits",
    "RidgeFit",
    "Specification",
    "SpecificationFit",
    "Study",
    "anova",
    "batch",
    "compare",
    "core",
    "datasets",
    "fit",
    "fit_many",
    "load",
    "ridge",
    "simulate",
    "specify",
]


def __getattr__(name: str) -> ModuleType:
    """`js.plot` and `js.sklearn` need extras, so they are imported when first used."""
    if name not in ("plot", "sklearn"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module(f"{__name__}.{name}")
