"""The code that runs on a GPU, run on TensorFlow's CPU device, against NumPy. And when a GPU is chosen."""

import numpy as np
import pytest
import tensorflow as tf
from scipy.sparse import random_array

from liftline import devices
from liftline.simulate.click_logs import clicks as simulate
from liftline.stats.ranking import csr, topk
from liftline.stats.ranking.backend import NUMPY
from liftline.stats.ranking.factorization import SparseFactors
from liftline.stats.ranking.interactions import Interactions
from liftline.stats.ranking.topk import TopKIndex, UpliftTopKIndex
from liftline.trainer.recs import blocks, gpu, gradients
from liftline.trainer.recs.als import WMF
from liftline.trainer.recs.logistic import ExposureMF, RelMFLog
from tests.helpers.rankings import all_scores


def log_of(users, items, clicks):
    table = simulate(users, items, clicks, "promoted").table
    return Interactions(csr.from_pairs(table["user"], table["item"], (users, items)))


@pytest.mark.parametrize(
    "model", [WMF(factors=4), RelMFLog(factors=4, steps=10), ExposureMF(factors=4, steps=10)], ids=str
)
def test_a_fit_equals_that_of_the_cpu(model, request, monkeypatch):
    monkeypatch.setattr(blocks, "CELLS_PER_BLOCK", 16)
    monkeypatch.setattr(gpu.TensorBackend, "normal", lambda self, *given: self.put(NUMPY.normal(*given)))
    log = log_of(80, 60, 450)
    expected, copied = all_scores(model.fit(log)), request.getfixturevalue("cpu_as_gpu")
    np.testing.assert_allclose(all_scores(model.fit(log)), expected, atol=2e-3)
    assert copied


def test_more_steps_copy_no_factors_and_another_log_is_not_traced_again(cpu_as_gpu):
    def bytes_copied(steps, users):
        cpu_as_gpu.clear()
        ExposureMF(steps=steps, tolerance=0).fit(log_of(users, 40, 2 * users))
        return sum(cpu_as_gpu)

    fewer, traces = bytes_copied(10, 1000), gradients._compiled.cache_info().misses
    assert (bytes_copied(20, 1000) - fewer) / 10 < 0.1 * (4 * 34 * 1000)  # a tenth of the users' table
    bytes_copied(10, 50)
    assert gradients._compiled.cache_info().misses == traces


def test_the_devices_own_draws_are_standard_normal_and_seeded():
    backend, rng = gpu.TensorBackend(devices.CPU), np.random.default_rng(0)
    first, second = (np.asarray(backend.normal(rng, (100, 100))) for _ in range(2))
    assert abs(first.mean()) < 0.05 and abs(first.std() - 1) < 0.05 and abs((first * second).mean()) < 0.05
    np.testing.assert_array_equal(backend.normal(np.random.default_rng(0), (100, 100)), first)


def test_lists_equal_those_of_the_cpu(monkeypatch):
    monkeypatch.setattr(topk, "GPU_ITEMS_SCALE", 1)  # so that there are several chunks
    rng, backend = np.random.default_rng(0), gpu.TensorBackend(devices.CPU)
    users, items, unshown = (np.float32(rng.integers(-9, 10, (rows, 4))) for rows in (50, 3000, 3000))
    seen, allowed = csr.from_pairs(*(rng.random((50, 3000)) < 0.1).nonzero(), (50, 3000)), rng.random(3000) < 0.9
    sparse = SparseFactors(
        *(
            np.rint(9 * random_array(shape, density=0.1, format="csr", dtype=np.float32, rng=rng))
            for shape in ((50, 9), (9, 3000))
        )
    )
    for options in ({}, {"seen": seen, "sparse": sparse}):
        np.testing.assert_equal(*(TopKIndex(items, allowed, on).top(users, 20, **options) for on in (backend, NUMPY)))
    uplift = (UpliftTopKIndex(items / 50, unshown / 50, allowed, np.arange(3000) % 3, on) for on in (backend, NUMPY))
    np.testing.assert_allclose(*(index.top(users, 20, seen)[1] for index in uplift), atol=1e-5)


@pytest.mark.slow
def test_small_work_and_work_without_room_stay_on_the_cpu(monkeypatch):
    monkeypatch.setattr(devices, "may_have_gpu", lambda: True)
    monkeypatch.setattr(devices, "available_devices", lambda: pytest.fail("It looked for a GPU."))
    monkeypatch.setattr(gpu, "thread_count", lambda: 2)
    assert not (gpu.suits_als(10**7, 64) or gpu.suits_lists(10**10, 64) or gpu.suits_steps(10**5))
    assert gpu.suits_als(10**8, 64) and gpu.suits_lists(10**12, 8) and gpu.suits_steps(10**7)
    assert gpu.choose_backend(is_large=False) is NUMPY

    monkeypatch.setattr(devices, "available_devices", lambda: [tf.config.list_logical_devices("CPU")[0].name])
    assert gpu.choose_backend(is_large=True) is NUMPY
    monkeypatch.setattr(devices, "is_gpu", lambda _: True)
    monkeypatch.setattr(gpu, "WORKING_BYTES", 0)
    assert gpu.choose_backend(True, 2**20).on_gpu and gpu.choose_backend(True, 2**50) is NUMPY


def test_the_work_of_a_search_counts_only_the_items_that_norms_cannot_rule_out():
    items = np.float32([[1, 0], [0, 1]] * 50 + [[0.1, 0.1]] * 900)
    index = TopKIndex(items)
    assert index.mean_scanned(np.float32([[1, 0]]), 10) == 100
    assert index.mean_scanned(np.float32([[-1, -1]]), 10) == 1000
