"""Pure JAX and NumPy: resampling schemes, the chunked and sharded runner, and intervals."""

from jaxsmooth.batch import intervals
from jaxsmooth.batch.constructors import (
    bayesian,
    block,
    cluster,
    pairs,
    parametric,
    residual,
    stratified,
    wild,
)
from jaxsmooth.batch.pure import bootstrap, sample
from jaxsmooth.batch.random import replicate_key
from jaxsmooth.batch.runner import Job, run
from jaxsmooth.batch.schemes import Scheme

__all__ = [
    "Job",
    "Scheme",
    "bayesian",
    "block",
    "bootstrap",
    "cluster",
    "intervals",
    "pairs",
    "parametric",
    "replicate_key",
    "residual",
    "run",
    "sample",
    "stratified",
    "wild",
]
