"""Runs a Ray cluster of one node on loopback, until its standard input closes."""

import sys

import ray
from ray._private.node import Node

if __name__ == "__main__":
    # Even with the dashboard and usage stats off, this process would ask cloud metadata services where it runs.
    Node.start_api_server = lambda *_, **__: None
    context = ray.init(
        address="local",
        num_cpus=2,
        num_gpus=0,
        include_dashboard=False,
        object_store_memory=100 << 20,
        _node_ip_address="127.0.0.1",
        _temp_dir=sys.argv[1],
    )
    print(context.address_info["gcs_address"], flush=True)
    sys.stdin.read()
    ray.shutdown()
