import types

import numpy as np
import pyarrow as pa
import pytest

from liftline.trainer.uplift.guardrails import case_control_sample


@pytest.mark.parametrize(("event_share", "events_kept"), [(0.01, 1), (0.15, 1 / 3)])
def test_a_sample_favours_events_and_its_weights_undo_that(event_share, events_kept):
    rng, count = np.random.default_rng(0), 200_000
    refund = (rng.random(count) < event_share) * rng.normal(-5, 1, count)
    rows = pa.record_batch({"weight": np.float32(rng.choice([0.5, 1.5], count)), "refund": refund})
    shards = types.SimpleNamespace(unshuffled=lambda _: [rows[:999], rows[999:]])
    sample = case_control_sample(shards, "refund", event_share, 0.1, rng).to_pandas()
    assert len(sample) == pytest.approx(count / 10, rel=0.03)
    assert np.count_nonzero(sample.refund) == pytest.approx(events_kept * np.count_nonzero(refund), rel=0.03)
    assert sample.weight.mean() == pytest.approx(1, rel=0.03)
    assert np.average(sample.refund, weights=sample.weight) == pytest.approx(refund.mean(), rel=0.05)
