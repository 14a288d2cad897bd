"""The public result classes, which delegate to the layers below."""

from jaxsmooth.analysis.diagnostics.influence import Influence
from jaxsmooth.analysis.ridge.diagnostics import Collinearity
from jaxsmooth.analysis.summary import Summary
from jaxsmooth.core import Family, Link
from jaxsmooth.resampling.variance_test import VarianceTest
from jaxsmooth.serialization.pickle_aliases import register_pickle_aliases

register_pickle_aliases(
    {
        "jaxsmooth.core._families": (Family, Link),
        "jaxsmooth.models.influence": (Influence,),
        "jaxsmooth.models.ridge_spectrum": (Collinearity,),
        "jaxsmooth.models.summary": (Summary,),
        "jaxsmooth.models.variance_test": (VarianceTest,),
    }
)
