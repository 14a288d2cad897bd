"""Build a custom estimator from `core`: a monotone increasing spline.

Increasing B-spline coefficients give an increasing curve, so `core.penalized_loss` is minimized
with the differences between coefficients parameterized as squares.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxsmooth import core

jax.config.update("jax_enable_x64", True)

x = np.linspace(0, 1, 200)
truth = 1 / (1 + np.exp(-30 * (x - 0.5)))
y = truth + 0.15 * np.random.default_rng(0).normal(size=len(x))

model = core.spline_model(x, np.arange(-3, 21) / 17, bs="ps")  # 20 cubic B-splines over [0, 1]
log_lam = np.zeros(1)


def compute_coefficients(parameters):
    return jnp.cumsum(parameters.at[1:].set(parameters[1:] ** 2))


def compute_objective(parameters):
    return core.penalized_loss(compute_coefficients(parameters), log_lam, model, y)


STEP_COUNT = 2000
optimizer = optax.adam(optax.cosine_decay_schedule(0.02, STEP_COUNT))


@jax.jit
def minimize(initial_parameters):
    def step(carry, _):
        parameters, state = carry
        updates, state = optimizer.update(jax.grad(compute_objective)(parameters), state)
        return (optax.apply_updates(parameters, updates), state), None

    (parameters, _), _ = jax.lax.scan(
        step, (initial_parameters, optimizer.init(initial_parameters)), length=STEP_COUNT
    )
    return model.design @ compute_coefficients(parameters)


curve = np.asarray(minimize(np.full(20, 0.2)))
print(f"RMSE against the true curve: {np.sqrt(np.mean((curve - truth) ** 2)):.3f}")
print("every 20th value:", curve[::20].round(3))
