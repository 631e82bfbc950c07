"""Fit one mixture across two processes on this machine, each holding only its own rows."""

import multiprocessing
import socket

import jax
import matplotlib.pyplot as plt
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

import jaxinfo as ji

CENTERS = np.array([[0.0, 100.0], [5.0, 130.0]])


def run_worker(rank, address):
    jax.config.update("jax_platforms", "cpu")
    jax.distributed.initialize(
        address,
        num_processes=2,
        process_id=rank,
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )
    # Each process has the rows of one cluster, so neither could fit the mixture alone.
    local_rows = np.float32(np.random.default_rng(rank).normal(CENTERS[rank], [1, 10], (20_000, 2)))
    sharding = NamedSharding(jax.make_mesh((jax.device_count(),), ("rows",)), PartitionSpec("rows"))
    data = jax.make_array_from_process_local_data(sharding, local_rows)
    result = ji.fit(ji.Mixture.of(ji.MultivariateNormal, 2), data, restarts=2)
    mixture = jax.device_get(result.distribution)
    jax.distributed.shutdown()

    np.testing.assert_allclose(np.sort(mixture.components.loc, axis=0), CENTERS, atol=0.3)
    if rank == 0:
        print(mixture.components.loc)
        ji.plot.density(mixture, local_rows[:2000]).set_title(
            "The whole fit, and the first process's rows"
        )
        plt.savefig("two_processes.png", dpi=90)


if __name__ == "__main__":
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    spawn = multiprocessing.get_context("spawn")
    workers = [
        spawn.Process(target=run_worker, args=(rank, address), daemon=True) for rank in range(2)
    ]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    raise SystemExit(any(worker.exitcode for worker in workers))
