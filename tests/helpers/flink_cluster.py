"""A standalone Flink cluster, Beam's job server and a worker pool, on loopback.

`make test-flink` gets the jars. Beam's Java servers listen on every interface whatever host they are given, so it
also runs these tests in a network namespace that has no other.
"""

import contextlib
import dataclasses
import json
import os
import pathlib
import shlex
import signal
import socket
import subprocess
import sysconfig
import time
import urllib.request
import venv

import psutil

from support import bring_up_loopback, free_port

ROOT = pathlib.Path(__file__).parents[2]
JARS, WORKER = ROOT / ".flink", ROOT / "tests/flink/worker.py"
FLINK = [JARS / "pyflink/lib/flink-dist-1.20.3.jar", *JARS.glob("pyflink/lib/log4j-*")]
OPENED = (
    "java.lang",
    "java.net",
    "java.io",
    "java.nio",
    "java.util",
    "java.util.concurrent",
    "java.util.concurrent.atomic",
    "sun.nio.ch",
)
LOG = """rootLogger.level = INFO
rootLogger.appenderRef.out.ref = out
appender.out.name = out
appender.out.type = CONSOLE
"""


@dataclasses.dataclass
class Cluster:
    processes: list[subprocess.Popen]
    rest: int
    options: dict  # for Liftline's commands

    def workers(self):
        return psutil.Process(self.processes[-1].pid).children()

    def ask(self, path):
        with urllib.request.urlopen(f"http://127.0.0.1:{self.rest}/{path}") as answer:
            return json.load(answer)


@contextlib.contextmanager
def running_cluster(folder, **environment):
    """A cluster with two task slots, which keeps its files in `folder`. Its processes also get the `environment`."""
    bring_up_loopback()
    rest, jobs, artifacts, pool = (free_port() for _ in range(4))
    (folder / "flink-conf.yaml").write_text(configuration(folder, rest))
    (folder / "log4j2.properties").write_text(LOG)
    python, boot = worker_environment(folder)
    commands = {
        "jobmanager": java(
            folder, "org.apache.flink.runtime.entrypoint.StandaloneSessionClusterEntrypoint", "-c", folder
        ),
        "taskmanager": java(folder, "org.apache.flink.runtime.taskexecutor.TaskManagerRunner", "-c", folder),
        "job-server": java(
            folder,
            "org.apache.beam.runners.flink.FlinkJobServerDriver",
            *("--flink-master", f"127.0.0.1:{rest}", "--job-host", "127.0.0.1", "--job-port", jobs),
            *("--artifact-port", artifacts, "--expansion-port", -1, "--artifacts-dir", folder / "artifacts"),
        ),
        "pool": [python, WORKER, f"--port={pool}", f"--boot={boot}"],
    }
    beam_args = [f"--job_endpoint=127.0.0.1:{jobs}", "--parallelism=2"]
    beam_args += ["--environment_type=EXTERNAL", f"--environment_config=127.0.0.1:{pool}"]
    started = Cluster([], rest, {"runner": "flink", "beam_args": beam_args})
    with contextlib.ExitStack() as stack:
        for name, command in commands.items():
            log = stack.enter_context(open(folder / f"{name}.log", "w"))
            process = subprocess.Popen(
                list(map(str, command)),
                stdout=log,
                stderr=log,
                cwd=folder,
                env=os.environ | {"PYTHONPATH": "", "NO_GCE_CHECK": "true"} | environment,
                start_new_session=True,
            )
            stack.callback(stop, process)
            started.processes.append(process)
        wait_until_ready(started, (jobs, pool), folder)
        yield started


def java(folder, main, *arguments):
    return [
        *("java", "-Xmx2g", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", f"-Djava.io.tmpdir={folder}"),
        *(f"--add-opens=java.base/{package}=ALL-UNNAMED" for package in OPENED),
        f"-Dlog4j.configurationFile={folder}/log4j2.properties",
        *("-cp", os.pathsep.join(map(str, [*FLINK, JARS / "beam/*"])), main, *arguments),
    ]


def configuration(folder, rest):
    hosts = ("jobmanager.rpc.address", "jobmanager.bind-host", "taskmanager.host", "taskmanager.bind-host")
    memory = {"task.heap": "1g", "framework.heap": "128m", "task.off-heap": "512m", "framework.off-heap": "128m"}
    settings = {
        **dict.fromkeys([*hosts, "rest.address", "rest.bind-address"], "127.0.0.1"),
        **{f"taskmanager.memory.{name}.size": size for name, size in (memory | {"managed": "1g"}).items()},
        **dict.fromkeys(["taskmanager.memory.network.min", "taskmanager.memory.network.max"], "256m"),
        **dict.fromkeys([f"taskmanager.memory.jvm-overhead.{end}" for end in ("min", "max")], "192m"),
        "taskmanager.memory.jvm-metaspace.size": "256m",
        "taskmanager.network.sort-shuffle.min-buffers": 16,
        "restart-strategy.type": "fixed-delay",
        "restart-strategy.fixed-delay.attempts": 2,
        "restart-strategy.fixed-delay.delay": "10 s",
        "taskmanager.cpu.cores": 2,
        "taskmanager.numberOfTaskSlots": 2,
        "jobmanager.rpc.port": free_port(),
        "rest.port": rest,
        "classloader.resolve-order": "parent-first",
        "io.tmp.dirs": folder,
    }
    return "".join(f"{name}: {value}\n" for name, value in settings.items())


def worker_environment(folder):
    """It borrows the libraries, but not the link through which they find this checkout."""
    venv.create(folder / "env")
    python, boot = folder / "env/bin/python", folder / "boot"
    (next(folder.glob("env/lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    boot.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, [python, WORKER]))} "$@" >&2\n')
    boot.chmod(0o755)
    return python, boot


def wait_until_ready(started, ports, folder):
    for _ in range(600):
        assert all(process.poll() is None for process in started.processes), f"see the logs in {folder}"
        with contextlib.suppress(OSError):
            for port in ports:
                socket.create_connection(("127.0.0.1", port)).close()
            if started.ask("overview")["slots-available"] == 2:
                return
        time.sleep(0.3)
    raise TimeoutError(f"The cluster did not start: see the logs in {folder}")


def stop(process):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
