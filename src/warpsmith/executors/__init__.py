"""Runs the judge's jobs on every GPU of this machine, or of a Ray cluster.

devices                     which GPUs there are
executor                    one device's judge
schedule                    which job goes to which executor, and what becomes of a lost one
local_backend, ray_backend  the executors and builders of this machine, and those of a cluster
"""

import importlib.util
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager

from warpsmith.executors.executor import Baselines
from warpsmith.executors.local_backend import local_workers
from warpsmith.executors.schedule import Workers
from warpsmith.judge import UsageError


def start(
    ray: str | None,
    device: str | None,
    baselines: Mapping[str, Baselines],
    jobs: int | None,
    builders: int | None,
    note: Callable[[str], None],
) -> AbstractContextManager[Workers]:
    """An executor for each device, here or at the address `ray`. Raises `UsageError`."""
    if ray is None:
        return local_workers(device, baselines, jobs, builders)
    if importlib.util.find_spec("ray") is None:
        raise UsageError("--ray needs Ray: in Warpsmith's folder, run pip install '.[ray]'")
    from warpsmith.executors.ray_backend import cluster_workers

    return cluster_workers(ray, device, baselines, jobs, builders, note)
