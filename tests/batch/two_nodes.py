"""Runs a Ray cluster of two nodes on loopback, each with its own build cache, until stdin ends."""

import json
import os
import sys

from ray.cluster_utils import Cluster

from warpsmith.executors.ray_session import loopback_only, node_settings

with loopback_only():
    cluster = Cluster()
    # By default it takes half a minute to give a node up.
    quick = {"health_check_period_ms": 1000, "health_check_initial_delay_ms": 0}
    for name, settings in {"head": {"_system_config": quick}, "worker": {}}.items():
        os.environ["WARPSMITH_CACHE_DIR"] = f"{sys.argv[1]}/{name}"
        node = cluster.add_node(**node_settings(cpus=1, gpus=0), **settings)
    pids = [each.process.pid for group in node.all_processes.values() for each in group]
    print(json.dumps({"address": cluster.address, "worker": pids}), flush=True)
    sys.stdin.read()
    cluster.shutdown()
