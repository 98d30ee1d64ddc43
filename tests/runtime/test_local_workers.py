"""The `direct` runner's worker processes give the launcher's results, fail as it does, and never outlive it."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from unittest import mock

import apache_beam as beam
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from apache_beam.metrics import MetricsFilter

import liftline
from liftline import progress
from liftline.errors import Failure, UsageError
from liftline.pipelines import pipeline
from liftline.runtime import workers
from liftline.runtime.engine import Engine
from liftline.runtime.runners import Runner
from liftline.transforms.combiners import SumGlobally
from liftline.transforms.io import ReadTable, WriteParquet
from liftline.transforms.parallel import MapBatches
from liftline.transforms.serving import _numbered_blocks
from support import output_of

GB = 1 << 30


@pytest.fixture(scope="module")
def shared_pool():
    with workers.using_pool(3) as pool:
        yield pool


@pytest.fixture
def pool(shared_pool):
    shared_pool.start_for(0)
    return shared_pool


def numbers(job, count=20):
    return (
        job | beam.Create(range(count), reshuffle=False) | beam.WithKeys(lambda n: n) | beam.GroupByKey() | beam.Keys()
    )


def worker_processes():
    return [child for child in psutil.Process().children() if workers.__name__ in child.cmdline()]


def test_results_keep_their_order_and_see_their_side_inputs(pool):
    def build(job):
        factor = beam.pvalue.AsSingleton(job | "Factor" >> beam.Create([7]))
        return numbers(job) | MapBatches(
            lambda n, factor: (time.sleep(0.05 * (n < 3)), n * factor, os.getpid()), factor
        )

    _, products, processes = zip(*output_of(build), strict=True)
    assert list(products) == [7 * n for n in range(20)]
    assert len(set(processes)) == 3 and os.getpid() not in processes


def test_nothing_listens(pool):
    output_of(numbers)
    sockets = [socket for process in worker_processes() for socket in process.net_connections("all")]
    assert len(sockets) >= 3 and not any(socket.laddr or socket.raddr for socket in sockets)


@pytest.mark.parametrize("count", [0, 1, 20])
@pytest.mark.parametrize("size", [1, 10_000])
def test_sums_of_any_size_add_up(pool, count, size):
    (total,) = output_of(lambda job: numbers(job, count) | beam.Map(lambda n: np.full(size, n + 1)) | SumGlobally())
    assert total is None if not count else total.tolist() == [count * (count + 1) // 2] * size


def test_rows_are_shown_counted_and_written_in_order(pool, tmp_path):
    pq.write_table(pa.table({"n": np.arange(9000)}), tmp_path / "in.parquet", row_group_size=1000)
    job, shown = pipeline("direct", "--direct_num_workers=3"), []
    read = job | ReadTable(str(tmp_path / "in.parquet"), ["n"], piece_bytes=1)
    _ = read | MapBatches(lambda batch: time.sleep(0.01) or batch) | WriteParquet(str(tmp_path / "out"))
    with progress.reported_to(shown.append):
        metrics = job.run().metrics()

    def total(name):
        return sum(counter.committed for counter in metrics.query(MetricsFilter().with_name(name))["counters"])

    assert sum(shown) == total("rows_read") == total("rows_written") == 9000 and total("milliseconds") >= 90
    assert len(list((tmp_path / "out").iterdir())) == 6
    assert pq.read_table(tmp_path / "out")["n"].to_pylist() == list(range(9000))


def test_a_killed_workers_bundle_is_run_again(pool, tmp_path):
    def die_once(number):
        with contextlib.suppress(FileExistsError):
            (tmp_path / "died").mkdir()
            os.kill(os.getpid(), signal.SIGKILL)
        return number

    assert output_of(lambda job: numbers(job) | beam.Map(die_once)) == list(range(20))
    assert len(worker_processes()) == 2


def test_the_first_mistake_is_told_as_it_is_and_ends_all_workers(pool, tmp_path):
    def refuse(number):
        if number == 0:  # the first mistake is found after a later one
            while not (tmp_path / "later").exists():
                time.sleep(0.05)
            time.sleep(0.3)
        elif number < 5:  # in the second bundle
            (tmp_path / "later").touch()
        else:
            time.sleep(60)
        raise UsageError(f"Row {number + 1} is wrong.")

    with pytest.raises(UsageError, match=r"^Row 1 is wrong\.$"):
        output_of(lambda job: numbers(job) | beam.Map(refuse))
    assert not worker_processes()


@pytest.mark.slow
def test_the_death_of_all_workers_names_the_way_out(pool):
    with pytest.raises(Failure, match="--direct_num_workers 1"):
        output_of(lambda job: numbers(job) | beam.Map(lambda _: os.kill(os.getpid(), signal.SIGKILL)))


def test_workers_end_with_a_killed_launcher():
    script = (
        "from liftline.runtime import workers as w; p = w.WorkerPool(2); p.start_for(0); print(flush=True); input()"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as launcher:
        launcher.stdout.readline()
        children = psutil.Process(launcher.pid).children()
        launcher.kill()
    assert len(children) == 2
    for child in children:
        with contextlib.suppress(psutil.NoSuchProcess):
            for _ in range(300):
                if child.status() == psutil.STATUS_ZOMBIE:
                    break
                time.sleep(0.1)
            else:
                pytest.fail("A worker outlived its launcher.")


@pytest.mark.parametrize(
    ("cores", "memory", "size", "expected"),
    [
        (16, 128, GB, 16),
        (16, 128, GB // 100, 1),
        (2, 128, GB, 1),
        (16, 8, GB, 4),
        (64, 256, GB // 4, 16),
        (8, 1, GB, 1),
    ],
)
def test_the_number_of_workers_suits_the_machine_and_the_input(monkeypatch, tmp_path, cores, memory, size, expected):
    (limit := tmp_path / "memory.max").write_text(f"{memory * GB}\n")
    monkeypatch.setattr("liftline.devices.CGROUP_MEMORY_LIMITS", [limit])
    monkeypatch.setattr(os, "sysconf", lambda _: 1 << 20)
    monkeypatch.setattr(workers, "usable_cores", lambda: cores)
    assert workers.workers_for(size) == expected


@pytest.fixture
def large_machine(monkeypatch):
    """A command's pool on 16 cores and 32 GB, whose workers are stand-ins."""
    monkeypatch.setattr(workers, "usable_cores", lambda: 16)
    monkeypatch.setattr("liftline.devices.memory_bytes", lambda: 32 * GB)
    monkeypatch.setattr(workers, "subprocess", mock.MagicMock())
    with workers.using_pool(None) as pool:
        yield pool


@pytest.mark.parametrize(
    ("runner", "dry_run", "expected"),
    [
        (Runner(), False, 16),
        (Runner(), True, 1),
        (Runner("direct", ("--direct_num_workers=1",)), False, 1),
        (Runner("direct", ("--direct_num_workers=3",)), False, 3),
        (Runner("flink"), False, 1),
    ],
)
def test_a_jobs_own_options_count_as_those_of_a_nights_file_must(large_machine, runner, dry_run, expected):
    Engine("", runner, dry_run=dry_run, input_bytes=lambda: GB).start_workers()
    assert large_machine.size == expected


@pytest.mark.parametrize(("size", "asked", "expected"), [(GB // 8, 0, 16), (GB, 0, 1), (GB, 2, 2)])
def test_a_large_model_is_copied_to_workers_only_on_request(large_machine, tmp_path, size, asked, expected):
    with open(tmp_path / "published.npz", "wb") as file:
        file.truncate(size)
    large_machine.start_for(GB)
    runner = Runner("direct", (f"--direct_num_workers={asked}",) if asked else ())
    Engine("", runner, input_bytes=lambda: GB, model=str(tmp_path)).start_workers()
    assert large_machine.size == expected


@pytest.mark.parametrize(("started", "left"), [(4, 4), (16, 1)])
def test_workers_that_hold_much_memory_make_room_and_come_back(large_machine, started, left):
    large_machine.start_for(GB, started)
    large_machine.make_room()
    assert large_machine.size == left
    large_machine.start_for(GB)
    assert large_machine.size == started


@pytest.mark.parametrize(("users", "count", "blocks"), [(100_000, 1, 2), (100_000, 16, 16), (3000, 16, 1)])
def test_every_worker_gets_users_to_list_for(users, count, blocks):
    cut = [block.ids for _, (block, _) in _numbered_blocks(pa.array(np.arange(users)), 50_000, count)]
    assert len(cut) == blocks and np.array_equal(pa.concat_arrays(cut), np.arange(users))


@pytest.mark.slow
def test_a_whole_run_on_workers_is_repeatable_and_has_the_launchers_effects(tmp_path, monkeypatch):
    monkeypatch.setattr("liftline.transforms.io.MIN_SPLIT_BYTES", 1)
    trial = liftline.simulate.trial(30_000, seed=3)
    pq.write_table(trial.table, data := tmp_path / "trial.parquet", row_group_size=2000)
    alone, first, second = (
        liftline.uplift.run(data, **trial.options, out=tmp_path / name, beam_args=["--direct_num_workers", name[0]])
        for name in ("1", "2a", "2b")
    )
    assert first.scores.equals(second.scores) and first.metrics.equals(second.metrics)
    assert len(list((tmp_path / "2a/scores").iterdir())) == 4
    effects = [run.metrics.query("metric == 'effect'").value for run in (alone, first)]
    np.testing.assert_allclose(*effects, atol=1e-3)
    assert alone.scores.iloc[:, 0].equals(first.scores.iloc[:, 0])
