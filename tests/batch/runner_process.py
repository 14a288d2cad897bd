"""A test job, and the script that runs it in a subprocess for test_runner.py."""

import signal
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import Partial

from jaxsmooth import batch
from jaxsmooth.batch.random import make_key_data

COUNT = 203


def run_replicate(key, scheme, index):
    """Run a loop whose iteration count depends on the data, as in a solver."""
    y, counts = batch.sample(key, scheme, index)
    target = jnp.exp(counts @ y)
    root = lax.while_loop(
        lambda x: jnp.abs(x * x / target - 1) > 1e-13, lambda x: (x + target / x) / 2, 1.0
    )
    return {"counts": counts, "root": root, "index": index}


def make_job(count=COUNT, seed=0, y=None, task=run_replicate):
    scheme = batch.pairs(np.sin(np.arange(20.0)) if y is None else y)
    return batch.Job(Partial(task, make_key_data(seed), scheme), count, 100)


def run_delayed_replicate(key, scheme, index):
    def print_index(index):
        sys.stdout.write(f"{np.max(np.asarray(index))}\n")
        sys.stdout.flush()
        time.sleep(delay_seconds)
        return index

    shape = jax.ShapeDtypeStruct((), np.int32)
    index = jax.pure_callback(print_index, shape, index.astype(np.int32), vmap_method="expand_dims")
    return run_replicate(key, scheme, index)


delay_seconds = 0.0

if __name__ == "__main__":
    mode, output_directory, *distributed_arguments = sys.argv[1:]
    if mode == "slow":
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
        delay_seconds = 0.1
        batch.run(
            [make_job(10_000, task=run_delayed_replicate)],
            chunk_size=4,
            checkpoint=output_directory,
        )
    else:
        jax.config.update("jax_num_cpu_devices", 2 if distributed_arguments else 4)
        if distributed_arguments:
            address, rank = distributed_arguments
            jax.distributed.initialize(address, 2, int(rank), coordinator_bind_address=address)
        assert jax.device_count() == 4
        batch.run([make_job(50)], chunk_size=8, checkpoint=f"{output_directory}/checkpoint")
        (result,) = batch.run(
            [make_job()], chunk_size=8, checkpoint=f"{output_directory}/checkpoint"
        )
        np.savez(f"{output_directory}/{jax.process_index()}.npz", **result)
