"""The worker processes with which the `direct` runner uses all of a machine's cores.

Threads stop scaling at the GIL, so a command with a large input starts a Python for each core, and keeps them until it
ends. Each is connected to the launcher by an anonymous pair of sockets, which has no address that anybody could reach.

`multiprocessing`'s pools would not do. Forking is unsafe once TensorFlow has run, and spawning runs the user's script
again in every worker.
"""

import argparse
import collections
import contextlib
import dataclasses
import enum
import importlib
import multiprocessing
import os
import pickle
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any

import pyarrow as pa

from liftline import devices, lazy, progress
from liftline.errors import Failure, UsageError, original_usage_error

MIN_CORES = 4  # on fewer, threads are as fast, and have no libraries to import again
MIN_INPUT_BYTES = 128 << 20
MIN_BYTES_PER_WORKER = 16 << 20
MEMORY_PER_WORKER = 2 << 30  # about twice what a worker takes, which leaves room for the launcher
MAX_MODEL_BYTES = 256 << 20  # of which each worker may load a copy. The launcher's threads share one.
MAX_IDLE_MEMORY_SHARE = 0.25  # that workers may keep while the launcher needs much, to save starting them again
THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS")

TaskFunction = contextlib.AbstractContextManager[Callable[[Any], Any]]


class _Message(enum.Enum):
    IMPORT = enum.auto()  # to a worker, with a module's name
    ENTER = enum.auto()  # to a worker, with a pickled `TaskFunction`
    TASK = enum.auto()  # to a worker, with an argument for that function
    EXIT = enum.auto()  # to a worker, which then releases the function
    PROGRESS = enum.auto()  # from a worker, with a number of rows
    RESULT = enum.auto()  # from a worker
    ERROR = enum.auto()  # from a worker, with an exception


def usable_cores() -> int:
    """Return the number of cores that a container's quota, the process's affinity and OMP_NUM_THREADS allow."""
    import joblib

    return int(min(joblib.cpu_count(), pa.cpu_count()))


def workers_for(input_bytes: int) -> int:
    """Return how many workers suit an input of this size on this machine. One means the launcher alone."""
    if input_bytes < MIN_INPUT_BYTES or (cores := usable_cores()) < MIN_CORES:
        return 1
    return max(min(cores, input_bytes // MIN_BYTES_PER_WORKER, devices.memory_bytes() // MEMORY_PER_WORKER), 1)


def requested_in(beam_args: Sequence[str]) -> int | None:
    """Return the number of workers that Beam's options ask for, or None if they leave that to Liftline."""
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--direct_num_workers", type=int)
    parser.add_argument("--direct_running_mode", default="in_memory")
    given, _ = parser.parse_known_args(beam_args)
    if (given.direct_num_workers or 0) < 0:
        raise UsageError("--direct_num_workers must be a number of processes, or 0 for one on each core.")
    return given.direct_num_workers if given.direct_running_mode == "in_memory" else 1  # else Beam starts its own


@dataclasses.dataclass
class WorkerPool:
    """Worker processes that run tasks. As a context manager, it ends them with the block.

    Attributes:
        requested: The number of workers that the user asked for, if she did. 0 stands for one for each core.
        size: The number that were started, or 1 while the launcher works alone.
    """

    requested: int | None = None
    size: int = dataclasses.field(default=1, init=False)
    _workers: dict[Connection, subprocess.Popen[bytes]] = dataclasses.field(default_factory=dict, init=False)
    _cleanup: contextlib.ExitStack = dataclasses.field(default_factory=contextlib.ExitStack, init=False)

    def __enter__(self) -> "WorkerPool":
        return self

    def __exit__(self, *_error: object) -> None:
        self.close()

    def start_for(self, input_bytes: int, requested: int | None = None, model_bytes: Callable[[], int] = int) -> None:
        """Have as many workers running as suit a job. It does not wait for them to start.

        Args:
            input_bytes: The size of the job's inputs.
            requested: The number that the job's own options ask for, as in a night's file. The command's comes first.
            model_bytes: Gives the size of any model that every worker would load.
        """
        if (requested := requested if self.requested is None else self.requested) is not None:
            size = requested or usable_cores()
        elif (size := self.size if self._workers else workers_for(input_bytes)) > 1 and model_bytes() > MAX_MODEL_BYTES:
            size = 1
        if self._workers and size == self.size:
            return
        self.close()
        self.size = size
        if size == 1:
            return
        environment = os.environ | dict.fromkeys(THREAD_VARIABLES, str(max(usable_cores() // size, 1)))
        environment |= devices.CPU_ONLY | {
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
            "TF_USE_LEGACY_KERAS": "1",
            "TMPDIR": self._cleanup.enter_context(tempfile.TemporaryDirectory()),  # a killed worker cleans up nothing
        }
        for _ in range(size):
            ours, theirs = multiprocessing.Pipe()
            with theirs:
                self._workers[ours] = subprocess.Popen(
                    [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                    stdin=subprocess.PIPE,
                    env=environment,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,  # Ctrl-C is for the launcher, which then ends its workers
                )
        self.preload("liftline.runtime.local")

    def preload(self, module: str) -> None:
        """Have the workers import a module now, while the launcher does the same."""
        for connection in self._workers:
            _send(connection, _Message.IMPORT, module)

    def map(self, function: TaskFunction, tasks: Sequence[Any]) -> list[Any]:
        """Return the result of each task, in order. If any fail, end all workers and raise the earliest task's error.

        A worker that is killed, as for lack of memory, is not replaced. Another takes its task.

        Args:
            function: A context manager that gives the function to call on a task. Each worker enters it once.
            tasks: The arguments. Whichever worker is idle takes the next.
        """
        pickled, results = pickle.dumps(function), [None] * len(tasks)
        waiting, entered = collections.deque(range(len(tasks))), set()
        running: dict[Connection, int] = {}
        errors: dict[int, Exception] = {}
        try:
            while waiting or running:
                for connection in [idle for idle in self._workers if idle not in running][: len(waiting)]:
                    if connection not in entered:
                        entered.add(connection)
                        _send(connection, _Message.ENTER, pickled)
                    running[connection] = waiting.popleft()
                    _send(connection, _Message.TASK, tasks[running[connection]])
                if not running:
                    raise Failure(
                        "Every worker process has died, most likely for lack of memory. To work in one process, end "
                        "the command with `-- --direct_num_workers 1`."
                    )
                for connection in _ready(running):
                    match _receive(connection):
                        case _Message.PROGRESS, rows:
                            progress.advance(rows)
                        case _Message.RESULT, result:
                            results[running.pop(connection)] = result
                        case _Message.ERROR, error:
                            errors[running.pop(connection)] = error
                            self._end(connection)
                        case None:
                            waiting.appendleft(running.pop(connection))
                            self._end(connection)
                if errors:  # earlier tasks finish first, so that a message names the same bad row every time
                    waiting.clear()
                    if min(errors) < min(running.values(), default=len(tasks)):
                        raise errors[min(errors)]
        except BaseException:
            self.close()  # so that none goes on writing into a draft that is being removed
            raise
        for connection in entered & self._workers.keys():
            _send(connection, _Message.EXIT)
        return results

    def make_room(self) -> None:
        """End the workers if they hold much of the machine's memory. The next job starts new ones."""
        if self.size * MEMORY_PER_WORKER / 2 > MAX_IDLE_MEMORY_SHARE * devices.memory_bytes():
            self.close()

    def close(self) -> None:
        """End the workers."""
        for process in self._workers.values():
            process.kill()
        for connection in list(self._workers):
            self._end(connection)
        self._cleanup.close()
        self.size = 1

    def _end(self, connection: Connection) -> None:
        with self._workers.pop(connection) as process, connection:
            process.kill()


_pools = [WorkerPool(requested=1)]


def current_pool() -> WorkerPool:
    """Return the pool of the running command. Outside a command, it never has workers."""
    return _pools[-1]


@contextlib.contextmanager
def using_pool(requested: int | None) -> Iterator[WorkerPool]:
    """Make a new pool the `current_pool` within the block."""
    with WorkerPool(requested) as pool:
        _pools.append(pool)
        try:
            yield pool
        finally:
            _pools.pop()


def _ready(running: dict[Connection, int]) -> list[Connection]:
    """Wait for messages, and return the connections that have one."""
    readable = wait(running)
    return [connection for connection in running if connection in readable]


def _send(connection: Connection, kind: _Message, content: Any = None) -> None:
    with contextlib.suppress(ConnectionError):  # that the other side is dead shows when its answer is awaited
        connection.send((kind.name, content))


def _receive(connection: Connection) -> tuple[_Message, Any] | None:
    """Return the next message, or None if the other side is dead."""
    try:
        name, content = connection.recv()
    except (EOFError, OSError):
        return None
    return _Message[name], content


def _serve(connection: Connection) -> None:
    """Be a worker: answer the launcher's messages until it ends."""
    threading.Thread(target=_exit_with_launcher, daemon=True).start()
    sending = threading.Lock()

    def send(kind: _Message, content: Any) -> None:
        with sending:
            _send(connection, kind, content)

    with (
        lazy.seldom_collected(),
        progress.reported_to(lambda rows: send(_Message.PROGRESS, rows)),
        contextlib.ExitStack() as entered,
    ):
        try:
            while message := _receive(connection):
                match message:
                    case _Message.IMPORT, module:
                        importlib.import_module(module)
                    case _Message.ENTER, pickled:
                        function = entered.enter_context(pickle.loads(pickled))
                    case _Message.TASK, task:
                        send(_Message.RESULT, function(task))
                    case _Message.EXIT, _:
                        entered.close()
        except Exception as error:
            send(_Message.ERROR, original_usage_error(error) or RuntimeError(traceback.format_exc()))


def _exit_with_launcher() -> None:
    """End this process as soon as the launcher is gone, however that died, and whatever this one is doing."""
    os.read(0, 1)
    os._exit(1)


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
