"""Optimize a spline's knots by gradient descent. Every step differentiates a complete refit."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxsmooth import core

jax.config.update("jax_enable_x64", True)

x = np.linspace(0, 1, 200)
truth = x + np.exp(-(((x - 0.7) / 0.06) ** 2))  # a bump too narrow for ten equally spaced knots
y = truth + 0.05 * np.random.default_rng(0).normal(size=len(x))


def compute_knots(log_gaps):
    """Strictly increasing knots from 0 to 1, for any `log_gaps`."""
    return jnp.append(0, jnp.cumsum(jax.nn.softmax(log_gaps)))


def compute_loss(log_gaps):
    # So few knots need almost no penalty. Without log_lam, REML would choose it at each step.
    fit = core.smooth(x, y, compute_knots(log_gaps), log_lam=-16.0)
    return jnp.log(jnp.mean((y - fit.fitted) ** 2)), fit.fitted


optimizer = optax.adam(0.05)


@jax.jit
def update_parameters(log_gaps, optimizer_state):
    gradient, fitted = jax.grad(compute_loss, has_aux=True)(log_gaps)
    updates, optimizer_state = optimizer.update(gradient, optimizer_state)
    return optax.apply_updates(log_gaps, updates), optimizer_state, fitted


log_gaps = np.zeros(9)
optimizer_state, errors = optimizer.init(log_gaps), []
for _ in range(400):
    log_gaps, optimizer_state, fitted = update_parameters(log_gaps, optimizer_state)
    errors.append(np.sqrt(np.mean((np.asarray(fitted) - truth) ** 2)))

knots = np.asarray(compute_knots(log_gaps))
print("knots:", knots.round(3))
print(f"RMSE: {errors[0]:.3f} with equally spaced knots, {errors[-1]:.3f} with optimized knots")
