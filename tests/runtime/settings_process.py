"""Checks for test_settings.py that need a new process: `python settings_process.py NAME`."""

import multiprocessing
import sys

import jax
import numpy as np

DATA = {"x": np.arange(12.0), "y": 2 * np.arange(12.0) + 1}


def compute_slope():
    import jaxsmooth as js

    return js.ridge("y ~ x", DATA, k=0.0).coef["x"]


def run_in_fork(function):
    """The result of `function` in a forked process. Leaving the pool terminates a hung worker."""
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply_async(function).get(timeout=60)


def get_fork_errors():
    import jaxsmooth as js

    errors = []
    for function, arguments in [
        (js.fit, ("y ~ x", DATA)),
        (js.ridge, ("y ~ x", DATA)),
        (js.simulate, (lambda key: {"draw": jax.random.normal(key)}, 3)),
        (js.batch.run, ([],)),
    ]:
        try:
            function(*arguments)
        except RuntimeError as error:
            errors.append(str(error))
    return errors


def check_fork_errors():
    assert ['"spawn"' in message for message in run_in_fork(get_fork_errors)] == [True] * 4


def check_fork():
    from joblib import Parallel, delayed

    import jaxsmooth  # noqa: F401  Importing it must not start JAX.

    assert np.isclose(run_in_fork(compute_slope), 2)
    jax.numpy.ones(2).block_until_ready()
    check_fork_errors()
    assert np.isclose(Parallel(2)([delayed(compute_slope)()])[0], 2)


def check_import_after_fork():
    jax.numpy.ones(2).block_until_ready()
    check_fork_errors()


def check_default_device():
    from jax.tree_util import Partial

    from jaxsmooth.batch import Job, run
    from jaxsmooth.runtime.programs import Program

    jax.config.update("jax_num_cpu_devices", 2)
    compute_chunk, devices = Program.__call__, set()

    def record_devices(*arguments):
        outputs = compute_chunk(*arguments)
        devices.update(outputs.devices())
        return outputs

    Program.__call__ = record_devices
    with jax.default_device(jax.devices()[1]):
        assert run([Job(Partial(lambda index: 2 * index), 5, 1)])[0].tolist() == [0, 2, 4, 6, 8]
    assert devices == {jax.devices()[1]}


if __name__ == "__main__":
    globals()[sys.argv[1]]()
