"""Train a small network whose last layer is a spline, refitted by REML in every forward pass.

The network maps three inputs to one index. The spline is fitted to y against that index on one set
of rows, and its error on a second set trains the network. A third set gives the test error.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxsmooth import core

jax.config.update("jax_enable_x64", True)

rng = np.random.default_rng(0)
NOISE_SD = 0.1
X = rng.uniform(-1, 1, (600, 3))
y = np.sin(2 * (X[:, 0] + X[:, 1] ** 2 - 0.5 * X[:, 2])) + NOISE_SD * rng.normal(size=len(X))
spline_rows, training_rows, test_rows = np.split(np.arange(len(X)), 3)
knots = np.linspace(-2.5, 2.5, 8)


def predict(weights):
    index = jnp.tanh(X @ weights["in"] + weights["bias"]) @ weights["out"]
    index = (index - index[spline_rows].mean()) / index[spline_rows].std()
    spline = core.smooth(index[spline_rows], y[spline_rows], knots)
    return core.basis(index, knots) @ spline.coef


def compute_loss(weights):
    squared_errors = (y - predict(weights)) ** 2
    return squared_errors[training_rows].mean(), jnp.sqrt(squared_errors[test_rows].mean())


optimizer = optax.adam(0.03)


@jax.jit
def update_weights(weights, optimizer_state):
    gradient, error = jax.grad(compute_loss, has_aux=True)(weights)
    updates, optimizer_state = optimizer.update(gradient, optimizer_state)
    return optax.apply_updates(weights, updates), optimizer_state, error


shapes = {"in": (3, 8), "bias": (8,), "out": (8,)}
weights = {name: 0.5 * rng.normal(size=shape) for name, shape in shapes.items()}
optimizer_state, errors = optimizer.init(weights), []
for _ in range(500):
    weights, optimizer_state, error = update_weights(weights, optimizer_state)
    errors.append(float(error))

print(f"test RMSE: {errors[0]:.3f} before training, {errors[-1]:.3f} after; noise sd {NOISE_SD}")
