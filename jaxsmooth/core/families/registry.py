"""The families that have a name."""

from dataclasses import replace

from jaxsmooth.core.families.base import Family
from jaxsmooth.core.families.beta import Beta
from jaxsmooth.core.families.binomial import Binomial
from jaxsmooth.core.families.gamma import Gamma
from jaxsmooth.core.families.gaussian import Gaussian
from jaxsmooth.core.families.huber import Huber
from jaxsmooth.core.families.links import Link
from jaxsmooth.core.families.log_gaussian import LogGaussian
from jaxsmooth.core.families.negative_binomial import NegativeBinomial
from jaxsmooth.core.families.poisson import Poisson
from jaxsmooth.core.families.quantile import Quantile
from jaxsmooth.core.families.quasi import QuasiBinomial, QuasiPoisson
from jaxsmooth.core.families.student import Student
from jaxsmooth.core.families.tweedie import Tweedie
from jaxsmooth.core.numerics.validation import check_choice

# The arguments are: no log-likelihood, the default link, a starting dispersion, and the name.
FAMILIES: dict[str, Family] = {
    family.name: family
    for family in [
        Gaussian(None, "identity", 1.0, "gaussian"),
        Huber(None, "identity", 1.0, "huber"),
        Binomial(None, "logit", None, "binomial"),
        Poisson(None, "log", None, "poisson"),
        Gamma(None, "log", 1.0, "gamma"),
        NegativeBinomial(None, "log", 2.0, "negbin"),
        Student.from_name("student"),
        Beta(None, "logit", 1.0, "beta"),
        Tweedie.from_name("tweedie"),
        QuasiPoisson(None, "log", 1.0, "quasipoisson"),
        QuasiBinomial(None, "logit", 1.0, "quasibinomial"),
        Quantile(None, "identity", None, "quantile"),
    ]
}
# By name, the families under whose links another solver is needed than under the default one.
LINK_VARIANTS: dict[str, Family] = {"gaussian": LogGaussian(None, "log", 1.0, "gaussian")}


def resolve_family(family: str | Family, link: str | Link | None, method: str) -> Family:
    """The `Family` with its link, after checking that `link` and `method` suit it."""
    if not isinstance(family, Family):
        check_choice("family", family, FAMILIES)
        family = FAMILIES[family]
    if link is not None:
        if (variant := LINK_VARIANTS.get(family.name)) and isinstance(
            get_saved_family(family), str
        ):
            default = FAMILIES[family.name]
            check_choice("link", link, default.links + variant.links)
            family = variant if link in variant.links else default
        family = replace(family, link=link)
    # The solvers for additive errors have no link, so they take no `Link` object either.
    is_linkless = family.has_additive_errors or family.is_location_family
    if is_linkless or not isinstance(family.link, Link):
        check_choice("link", family.link, family.links)
    if method not in family.methods:
        raise ValueError(
            f"method={method!r} does not suit the {family.name} family; choose from "
            f"{list(family.methods)}"
        )
    return family


def get_saved_family(family: Family) -> str | Family:
    """The name of a registered family, or else the family itself."""
    registered = (type(table.get(family.name)) for table in (FAMILIES, LINK_VARIANTS))
    return family.name if type(family) in registered else family
