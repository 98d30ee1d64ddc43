import socket

import pyarrow.parquet as pq
import pytest
from hypothesis import settings

import clouds
import liftline

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def only_loopback():
    """Fail any test that looks up a host other than this one."""
    look_up = socket.getaddrinfo

    def guarded(host, *arguments, **options):
        assert host in (None, "localhost", "127.0.0.1", "::1", socket.gethostname()), f"looked up {host}"
        return look_up(host, *arguments, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(socket, "getaddrinfo", guarded)
        yield


@pytest.fixture
def no_sockets(monkeypatch):
    def refuse(*arguments, **_):
        pytest.fail(f"connected to {arguments}")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)


@pytest.fixture
def bucket(monkeypatch):
    with clouds.bucket(monkeypatch) as path:
        yield path


@pytest.fixture(scope="session")
def trial():
    return liftline.simulate.trial(60_000, seed=1)


@pytest.fixture(scope="session")
def trial_file(trial, tmp_path_factory):
    path = tmp_path_factory.mktemp("trial") / "trial.parquet"
    pq.write_table(trial.table, path)
    return path


@pytest.fixture(scope="session")
def finished(trial, trial_file, tmp_path_factory):
    """One whole run, which tests only read."""
    return liftline.uplift.run(trial_file, **trial.options, out=tmp_path_factory.mktemp("run"))


@pytest.fixture
def cpu_as_gpu(monkeypatch):
    """Send all of recommendation's work down the GPU's path, on the CPU. Return the sizes of what is copied there."""
    from tensorflow.python.framework import constant_op

    from liftline import devices
    from liftline.trainer.recs import gpu

    copied, convert = [], constant_op.convert_to_eager_tensor

    def counting(value, *arguments, **options):
        copied.append(getattr(value, "nbytes", 0))
        return convert(value, *arguments, **options)

    monkeypatch.setattr(constant_op, "convert_to_eager_tensor", counting)
    monkeypatch.setattr(devices, "may_have_gpu", lambda: True)
    monkeypatch.setattr(devices, "is_gpu", lambda _: True)
    for least in ("MIN_ALS_PRODUCTS", "MIN_LIST_PRODUCTS", "MIN_STEP_PAIRS", "WORKING_BYTES"):
        monkeypatch.setattr(gpu, least, 0)
    return copied
