"""The devices that TensorFlow computes on, and the machine's memory.

Work goes to a GPU only if it is large enough to repay the seconds that starting CUDA takes. A GPU that is asked for and
not found is then an error, never a silent fall back to the CPU. TensorFlow is imported only inside the functions, since
that takes seconds too.
"""

import contextlib
import ctypes
import os
import sys

from liftline.errors import UsageError

GPUS_VARIABLE = "LIFTLINE_GPUS"  # the number of GPUs that this process must find
CPU_ONLY = {"CUDA_VISIBLE_DEVICES": "-1", GPUS_VARIABLE: "0"}  # the environment of a process that uses no GPU
CPU = "/device:CPU:0"
CUSOLVER = "nvidia/cusolver/lib/libcusolver.so.11"  # within site-packages
NVIDIA_DRIVER = "/dev/nvidiactl"
CGROUP_MEMORY_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
MIN_TRIAL_ROWS_FOR_GPU = 50_000_000  # the gradient steps on fewer take a CPU about as long as starting CUDA and XLA

_is_first_use = False  # whether this process is Liftline's own, and has not used TensorFlow yet


def own_process() -> None:
    """Let the first use of TensorFlow hide the GPUs and set its threads. That is final, so only a program may."""
    global _is_first_use
    _is_first_use = True


def gpu_suits_trial(rows: int) -> bool:
    """Return whether the uplift networks of a trial with so many rows should train on any GPUs."""
    asked = os.environ.get(GPUS_VARIABLE)
    return asked != "0" if asked else rows >= MIN_TRIAL_ROWS_FOR_GPU


def configure(use_gpu: bool = True) -> None:
    """Prepare TensorFlow to use GPUs, without starting it. Call this before it first looks for one.

    Args:
        use_gpu: Whether the coming work may need one. TensorFlow starts every GPU that it sees, needed or not.
    """
    import tensorflow as tf

    global _is_first_use
    if _is_first_use and not use_gpu and os.environ.get(GPUS_VARIABLE, "0") == "0":
        os.environ.update(CPU_ONLY)
    _is_first_use = False
    # Otherwise the first process takes all of a GPU's memory, and Beam runs several on a machine.
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    # TensorFloat-32 keeps three digits, and an uplift is a small difference between two predictions.
    tf.config.experimental.enable_tensor_float_32_execution(False)
    # TensorFlow 2.21 searches the folder of every CUDA wheel but this one, and without it registers no GPU.
    if library := _cusolver_path():
        try:
            ctypes.CDLL(library)
        except OSError as error:
            raise UsageError(
                f"CUDA is installed, but cannot be loaded: {error}. Install Liftline's gpu extra again, "
                "or set CUDA_VISIBLE_DEVICES=-1 to use the CPU."
            ) from error


def check_gpus() -> None:
    """Raise `UsageError` if this process's environment asks for GPUs that TensorFlow does not find."""
    if count := os.environ.get(GPUS_VARIABLE):
        if not count.isdecimal():
            raise UsageError(f"{GPUS_VARIABLE} must be a number of GPUs, not {count!r}.")
        require_gpus(int(count), f"--vertex-gpus or {GPUS_VARIABLE}", "set that to 0")
    elif "CUDA_VISIBLE_DEVICES" in os.environ and not _gpus_hidden():
        require_gpus(1, "CUDA_VISIBLE_DEVICES", "set that to -1")
    elif _cusolver_path() and os.path.exists(NVIDIA_DRIVER):
        require_gpus(1, "Installing CUDA beside NVIDIA's driver", "set CUDA_VISIBLE_DEVICES=-1")


def may_have_gpu() -> bool:
    """Return whether this process can expect a GPU, without loading TensorFlow to look for one."""
    if _gpus_hidden() or os.environ.get(GPUS_VARIABLE) == "0":
        return False
    return bool(os.environ.get(GPUS_VARIABLE)) or "CUDA_VISIBLE_DEVICES" in os.environ or os.path.exists(NVIDIA_DRIVER)


def require_gpus(count: int, asked_by: str, to_use_cpu: str) -> None:
    """Raise unless TensorFlow finds `count` GPUs. The message says what asked for them, and how to do without."""
    if not count:
        return
    import tensorflow as tf

    configure()
    if (gpus := len(tf.config.list_physical_devices("GPU"))) < count:
        raise UsageError(
            f"{asked_by} asks for {count} GPU{'s' * (count > 1)}, but TensorFlow finds {gpus or 'none'}. It needs "
            "NVIDIA's driver, and CUDA from Liftline's gpu extra or from an image built with deploy/gpu.Dockerfile. "
            f"To use the CPU, {to_use_cpu}."
        )


def available_devices(task: str = "", use_gpu: bool = True) -> list[str]:
    """Return the names of the GPUs, or else of the CPU, which may be split into virtual devices.

    In a cluster, `task` is the prefix of the names of this worker's own.
    """
    import tensorflow as tf

    configure(use_gpu)
    if use_gpu:
        check_gpus()
    local = [device for device in tf.config.list_logical_devices() if device.name.startswith(task)]
    gpus, cpus = ([device.name for device in local if device.device_type == kind] for kind in ("GPU", "CPU"))
    return gpus if gpus and use_gpu else cpus


def scoring_device(gpu_worker: bool = False) -> str:
    """Return the device on which to score rows: the CPU, unless this is a cluster's worker that was given GPUs.

    The networks are so small that copying rows to a GPU, and the string operations that stay behind, cost more than
    the GPU saves.
    """
    if not gpu_worker:
        if _is_first_use:  # a model's blocks of rows run in parallel already, and sharing each operation only spins
            os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")
        configure(use_gpu=False)
        return CPU
    require_gpus(1, "Dataflow's worker_accelerator", "leave that option out")
    gpus = available_devices()
    return gpus[os.getpid() % len(gpus)]  # a machine's processes spread over its GPUs


def on_cpu() -> contextlib.AbstractContextManager[object]:
    """Return a context in which TensorFlow, if it is in use, takes a GPU only where this thread names one."""
    if _is_first_use or not (tf := sys.modules.get("tensorflow")):
        return contextlib.nullcontext()
    configure()
    return tf.device(CPU) if tf.config.list_physical_devices("GPU") else contextlib.nullcontext()


def is_gpu(device: str) -> bool:
    """Return whether a device's name is that of a GPU."""
    return "device:GPU:" in device


def memory_bytes() -> int:
    """Return the machine's memory, or a container's share of it."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for path in CGROUP_MEMORY_LIMITS:
        with contextlib.suppress(OSError, ValueError), open(path) as file:
            limits.append(int(file.read()))
    return min(limits)


def _gpus_hidden() -> bool:
    return os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1", "NoDevFiles")  # the last is Slurm's


def _cusolver_path() -> str | None:
    """Return the path of cuSOLVER in NVIDIA's wheel, if that is installed and GPUs may be used."""
    paths = (os.path.join(folder, CUSOLVER) for folder in sys.path if folder)
    return None if _gpus_hidden() else next(filter(os.path.exists, paths), None)
