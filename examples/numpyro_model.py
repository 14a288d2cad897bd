"""A Bayesian spline whose predictor is measured with error. It needs the extra `numpyro`."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist

import jaxsmooth as js

numpyro.enable_x64()
rng = np.random.default_rng(0)
true_x = rng.uniform(size=100)
measured_x, y = rng.normal(true_x, 0.04), rng.normal(np.sin(6 * true_x), 0.1)

fit = js.fit("y ~ s(x, k=8)", {"x": measured_x, "y": y})
precision = fit.lam.item() * fit.spec.build_model().penalties[0] / fit.sigma**2


def model():
    x = numpyro.sample("x", dist.Normal(measured_x, 0.04))
    coef = numpyro.sample("coef", dist.Normal(0, 10).expand([len(precision)]))
    numpyro.factor("roughness", -coef @ precision @ coef / 2)
    sigma = numpyro.sample("sigma", dist.HalfNormal(1))
    numpyro.sample("y", dist.Normal(fit.spec.design_matrix({"x": x}) @ coef, sigma), obs=y)


mcmc = numpyro.infer.MCMC(numpyro.infer.NUTS(model), num_warmup=300, num_samples=300)
mcmc.run(jax.random.key(0))
sigma = float(mcmc.get_samples()["sigma"].mean())
print(f"sigma: {fit.sigma:.3f} ignoring the error in x, {sigma:.3f} allowing for it; truth 0.1")
