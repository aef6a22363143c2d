"""A Ray cluster for tests and benchmarks, which stays on 127.0.0.1 and contacts nothing else."""

from __future__ import annotations

import contextlib
import os
import secrets
import tempfile
from collections.abc import Iterator
from typing import Any
from unittest import mock


@contextlib.contextmanager
def local_ray(cpus: float) -> Iterator[Any]:
    """Starts a head node and connects to it. Yields the `Cluster`, for `add_node`."""
    with contextlib.ExitStack() as stack:
        settings = {
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system, this means loopback only.
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_AUTH_TOKEN": secrets.token_hex(16),  # Else Ray writes one into the home folder.
            # Short, for the sockets in it; and our own, so that no other program joins by chance.
            "RAY_TMPDIR": stack.enter_context(tempfile.TemporaryDirectory(prefix="r", dir="/tmp")),
        }
        stack.enter_context(mock.patch.dict(os.environ, settings))
        import ray
        from ray.cluster_utils import Cluster

        # Read when Ray was imported, which may have been earlier.
        stack.enter_context(mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False))
        # Even with the dashboard and the usage statistics off, this server starts, and asks the
        # metadata addresses of three clouds where it is running.
        stack.enter_context(mock.patch("ray._private.node.Node.start_api_server"))
        cluster = Cluster()
        stack.callback(cluster.shutdown)
        add_node(cluster, cpus, include_dashboard=False, no_monitor=True)
        stack.callback(ray.shutdown)
        ray.init(address=cluster.address, logging_level="error", log_to_driver=False)
        yield cluster


def add_node(cluster: Any, cpus: float, custom: dict[str, float] | None = None, **more: Any) -> Any:
    from ray._private.accelerators import get_all_accelerator_resource_names

    # Ray looks for each kind of accelerator unless it is told how many there are.
    none = dict.fromkeys(set(get_all_accelerator_resource_names()) - {"GPU"}, 0)
    return cluster.add_node(
        node_ip_address="127.0.0.1",
        num_cpus=cpus,
        num_gpus=0,
        resources={**none, **(custom or {})},
        object_store_memory=400 * 2**20,
        **more,
    )
