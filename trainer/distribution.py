"""Data-parallel training: the processes and devices that train together, and how they exchange arrays.

A worker is a process. Each of its GPUs, or else its CPU, is a replica. Worker 0 is the chief, which alone writes
files. `TF_CONFIG` names the workers of a cluster; without it the group is this process's own devices, so one code path
serves a laptop and a cluster. Only forming a group loads TensorFlow.
"""

import contextlib
import itertools
import json
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np

from liftline import devices
from liftline.artifacts.serialization import from_npz, to_npz
from liftline.errors import UsageError

ROLES = {"chief": "chief", "master": "chief", "worker": "worker"}
COLLECTIVE_KEY = 1 << 20  # for our collective operations, clear of the keys that TensorFlow gives out

T = TypeVar("T")
Arrays = dict[str, np.ndarray]
Cluster = dict[str, list[str]]  # the addresses of each role's workers


class ReplicaGroup:
    """All replicas of a training task, as one worker sees them.

    `all_reduce` and `broadcast` wait for every worker, so all workers must call them in the same order.

    Attributes:
        devices: The names of this worker's devices.
        replicas: The number, in the whole group, of the replica on each of those devices.
        size: The number of replicas over all workers.
        workers: The number of workers.
        is_chief: Whether this is worker 0.
        on_gpu: Whether the devices are GPUs.
    """

    def __init__(self, worker: int = 0, workers: int = 1, local_devices: Sequence[str] = ()) -> None:
        import tensorflow as tf

        self.devices = list(local_devices or devices.available_devices())
        self.workers = workers
        self.is_chief = worker == 0
        self.on_gpu = devices.is_gpu(self.devices[0])
        self._host = tf.DeviceSpec.from_string(self.devices[0]).replace(device_type="CPU", device_index=0).to_string()
        self._instance_keys = itertools.count(COLLECTIVE_KEY)
        devices_by_worker = self.all_reduce(len(self.devices) * (np.arange(workers) == worker).astype(np.int64))
        self.size = int(devices_by_worker.sum())
        first_replica = int(devices_by_worker[:worker].sum())
        self.replicas = range(first_replica, first_replica + len(self.devices))

    def __str__(self) -> str:
        description = f"{self.size} {'GPU' if self.on_gpu else 'CPU device'}{'s' * (self.size > 1)}"
        return description + (f" of {self.workers} workers" if self.workers > 1 else "")

    def map(self, function: Callable[..., T], *arguments: Sequence[Any]) -> list[T]:
        """Call `function` on each of this worker's devices in parallel. Each sequence has an item for each device."""
        import tensorflow as tf

        def call_on(device: str, *device_arguments: Any) -> T:
            with tf.device(device):
                return function(*device_arguments)

        if len(self.devices) == 1:
            return list(map(function, *arguments))
        with ThreadPoolExecutor(len(self.devices)) as pool:
            return list(pool.map(call_on, self.devices, *arguments))

    def all_reduce(self, values: np.ndarray) -> np.ndarray:
        """Return the sum of `values` over the workers. All get the same bits, and so decide alike from them."""
        import tensorflow as tf

        if self.workers == 1:
            return values
        with tf.device(self._host):
            total = tf.raw_ops.CollectiveReduceV2(
                input=tf.constant(values),
                group_size=self.workers,
                group_key=COLLECTIVE_KEY,
                instance_key=next(self._instance_keys),
                ordering_token=[],
                merge_op="Add",
                final_op="Id",
                communication_hint="ring",
            )
        return np.asarray(total.numpy())

    def broadcast(self, arrays: Arrays) -> Arrays:
        """Return the chief's `arrays` on every worker. What the other workers pass is ignored."""
        if self.workers == 1:
            return arrays
        # The others cannot know the shapes, so the arrays travel as bytes, to which the others add zeros.
        content = to_npz(**arrays) if self.is_chief else b""
        size = int(self.all_reduce(np.array([len(content)]))[0])
        words = np.frombuffer(content.ljust(size + -size % 8, b"\0"), np.int64)
        return from_npz(self.all_reduce(words).tobytes()[:size])


_active_groups: list[ReplicaGroup] = []


def current_group() -> ReplicaGroup:
    """Return the group that this process has joined, or else a group of its own devices."""
    return _active_groups[-1] if _active_groups else ReplicaGroup()


@contextlib.contextmanager
def using_group(group: ReplicaGroup) -> Iterator[ReplicaGroup]:
    """Make `group` the `current_group` within the block."""
    _active_groups.append(group)
    try:
        yield group
    finally:
        _active_groups.pop()


@contextlib.contextmanager
def group_for_trial(rows: int) -> Iterator[None]:
    """Within the block, train on the CPU if a trial of so many rows is too small for a GPU, and no group is in use."""
    if _active_groups or devices.gpu_suits_trial(rows):
        yield
        return
    with using_group(ReplicaGroup(local_devices=devices.available_devices(use_gpu=False))), devices.on_cpu():
        yield


@contextlib.contextmanager
def join_cluster() -> Iterator[ReplicaGroup]:
    """Form a group with any workers that `TF_CONFIG` names. Call it before TensorFlow computes anything."""
    import tensorflow as tf

    cluster, worker = configured_cluster()
    devices.configure()
    if tasks := _tasks(cluster):
        role, index = tasks[worker]
        resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
            tf.train.ClusterSpec(cluster), task_type=role, task_id=index, rpc_layer="grpc"
        )
        # The strategy only connects the processes, and ends them all if one dies.
        tf.distribute.MultiWorkerMirroredStrategy(resolver)
        group = ReplicaGroup(worker, len(tasks), devices.available_devices(f"/job:{role}/replica:0/task:{index}/"))
    else:
        group = ReplicaGroup()
    with using_group(group):
        yield group
        group.all_reduce(np.zeros(1))  # a barrier: to the others, a worker that left early would look dead


def configured_cluster() -> tuple[Cluster, int]:
    """Return what `parse_tf_config` makes of this process's `TF_CONFIG`."""
    return parse_tf_config(os.environ.get("TF_CONFIG") or "{}")


def parse_tf_config(config: str) -> tuple[Cluster, int]:
    """Return the cluster, with the chief first, and this worker's number in it. A lone worker's cluster is empty."""
    try:
        parsed = json.loads(config)
        by_role = {ROLES[role]: list(addresses) for role, addresses in parsed.get("cluster", {}).items() if addresses}
        cluster = dict(sorted(by_role.items()))
        tasks = _tasks(cluster)
        if len(tasks) <= 1:
            return {}, 0
        return cluster, tasks.index((ROLES[parsed["task"]["type"]], int(parsed["task"]["index"])))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UsageError(
            f"TF_CONFIG cannot be used ({error}). It must be JSON with a `cluster` of only `chief` and `worker` "
            "addresses, and this process's `task`: its `type` and `index` among them."
        ) from error


def _tasks(cluster: Cluster) -> list[tuple[str, int]]:
    """Return each worker's role, and its index within that role."""
    return [(role, index) for role, addresses in cluster.items() for index in range(len(addresses))]
