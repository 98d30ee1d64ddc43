import tempfile
import time
from pathlib import Path

import apache_beam as beam
import pytest

from liftline.errors import UsageError
from liftline.transforms.parallel import MapBatches
from support import output_of


def mapped(function, *arguments):
    return output_of(lambda job: job | beam.Create(range(20), reshuffle=False) | MapBatches(function, *arguments))


def test_results_keep_their_order_and_none_is_dropped():
    def unevenly(number, factor):
        time.sleep(0.01 * (number % 3 == 0))
        return None if number % 5 == 0 else number * factor

    assert mapped(unevenly, 2) == [2 * number for number in range(20) if number % 5]


@pytest.mark.parametrize("faulty", [3, 18])
def test_the_first_mistake_is_the_one_told(faulty):
    def refusing(number):
        time.sleep(0.05 * (number == faulty))
        if number >= faulty:
            raise UsageError(f"Row {number} is wrong.")

    with pytest.raises(UsageError, match=f"^Row {faulty} is wrong.$"):
        mapped(refusing)


def test_no_thread_is_at_work_once_an_earlier_step_has_failed():
    def failing(number):
        if number == 1:
            raise UsageError("Wrong.")
        return number

    def slow(_):
        time.sleep(0.5)
        done.touch()

    with tempfile.TemporaryDirectory() as folder:
        done = Path(folder) / "done"
        with pytest.raises(UsageError):
            output_of(lambda job: job | beam.Create([0, 1], reshuffle=False) | beam.Map(failing) | MapBatches(slow))
        assert done.exists()
