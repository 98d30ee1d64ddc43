import ctypes
import os

import pytest
import tensorflow as tf

from liftline import devices
from liftline.errors import UsageError
from liftline.trainer import distribution


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda _: [])
    for name in ("CUDA_VISIBLE_DEVICES", devices.GPUS_VARIABLE):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(devices, "NVIDIA_DRIVER", "/no/driver")


@pytest.fixture
def cusolver(tmp_path, monkeypatch):
    """A file where NVIDIA's wheel puts the library."""
    (path := tmp_path / "nvidia/cusolver/lib/libcusolver.so.11").parent.mkdir(parents=True)
    path.touch()
    monkeypatch.syspath_prepend(tmp_path)
    return str(path)


@pytest.mark.parametrize("variable", ["CUDA_VISIBLE_DEVICES", devices.GPUS_VARIABLE])
def test_a_gpu_that_is_asked_for_must_be_found(monkeypatch, variable):
    monkeypatch.setenv(variable, "1")
    with pytest.raises(UsageError, match=f"{variable} asks for 1 GPU, but TensorFlow finds none"):
        devices.available_devices()


def test_cuda_is_loaded_and_beside_a_driver_must_give_a_gpu(cusolver, monkeypatch):
    monkeypatch.setattr(ctypes, "CDLL", (loaded := []).append)
    assert devices.available_devices() and loaded == [cusolver]
    monkeypatch.setattr(devices, "NVIDIA_DRIVER", cusolver)
    with pytest.raises(UsageError, match="CUDA_VISIBLE_DEVICES=-1"):
        devices.available_devices()


def test_a_damaged_cuda_stops_only_those_who_want_a_gpu(cusolver, monkeypatch):
    with pytest.raises(UsageError, match="cannot be loaded"):
        devices.available_devices()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    assert devices.available_devices()


@pytest.mark.parametrize(
    ("is_program", "asked", "uses", "hidden"),
    [
        (True, None, [False], True),
        (True, None, [True, False], False),
        (True, "1", [False], False),
        (False, None, [False], False),
    ],
)
def test_only_a_program_whose_first_work_needs_no_gpu_hides_them(monkeypatch, is_program, asked, uses, hidden):
    monkeypatch.setattr(os, "environ", {devices.GPUS_VARIABLE: asked} if asked else {})
    monkeypatch.setattr(devices, "_is_first_use", is_program)
    for use_gpu in uses:
        devices.configure(use_gpu)
    assert (os.environ.get("CUDA_VISIBLE_DEVICES") == "-1") == hidden


@pytest.mark.parametrize(
    ("rows", "asked", "on_gpu"), [(10**6, None, False), (10**8, None, True), (100, "1", True), (10**8, "0", False)]
)
def test_a_trial_trains_on_a_gpu_if_it_is_large_or_one_is_asked_for(monkeypatch, rows, asked, on_gpu):
    found = [tf.config.LogicalDevice(f"/device:{kind}:0", kind) for kind in ("CPU", "GPU")]
    monkeypatch.setattr(tf.config, "list_logical_devices", lambda: found)
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda _: found[1:])
    if asked:
        monkeypatch.setenv(devices.GPUS_VARIABLE, asked)
    with distribution.group_for_trial(rows):
        assert distribution.current_group().on_gpu == on_gpu
        assert devices.scoring_device() == devices.CPU
