"""tf.Transform and the trainer open gs:// through TensorFlow's own client, which only speaks TLS to Google's hosts.

So the emulator stands in as its proxy, in a network namespace from which nothing else can be reached. TensorFlow
holds the GIL during some requests, so it must run in another process than the emulator.
"""

import json
import os
import re
import subprocess
import sys

import pandas as pd
import pytest

import clouds
import liftline
from liftline import storage
from support import bring_up_loopback, has_only_loopback

PREPARE_ON_DATAFLOW = """
import json, sys
sys.path.append(sys.argv[1])
import clouds, liftline
with clouds.serving(clouds.Dataflow()) as mock:
    endpoint = f"--dataflow_endpoint=http://localhost:{mock.server_port}"
    beam_args = ["--project=shop", "--region=r", "--no_auth", endpoint]
    liftline.uplift.prepare(**json.loads(sys.argv[2]), runner="dataflow", beam_args=beam_args)
"""


@pytest.fixture
def server(request, monkeypatch, tmp_path):
    """The emulator or, outside the namespace, None once the test has passed inside it."""
    if not has_only_loopback():
        again = [sys.executable, "-m", "pytest", "-q", "-m", "", "--tb=short", request.node.nodeid]
        subprocess.run(["unshare", "--map-root-user", "--net", *again], cwd=request.config.rootpath, check=True)
        yield None
        return
    bring_up_loopback()
    with clouds.cloud_storage(monkeypatch) as server:
        for name, value in server.start_tls(tmp_path).items():
            monkeypatch.setenv(name, value)
        yield server


def python(*words):
    subprocess.run([sys.executable, *words], check=True, timeout=240)


def tunnelled(server, method, pattern):
    return any(used == method and re.search(pattern, address) for used, address in server.traffic.tunnelled)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="It needs a network namespace.")
def test_workers_prepare_a_trial_in_a_bucket_and_the_task_trains_on_it(server, tmp_path):
    if server is None:
        return
    trial, run = liftline.simulate.trial(4000), "gs://shop/runs/offer"
    storage.write_parquet("gs://shop/trial.parquet", trial.table)
    options = json.dumps(trial.options | {"data": "gs://shop/trial.parquet", "out": run})
    python("-c", PREPARE_ON_DATAFLOW, os.path.dirname(clouds.__file__), options)
    assert tunnelled(server, "POST", "prepared/_tft/.*saved_model.pb")
    assert not storage.matching(f"{run}/prepared/_tft/**")

    server.traffic.tunnelled.clear()
    python("-m", "liftline.trainer.task", f"{run}/prepared", "gs://shop/trained", "--model=plain", "--epochs=2")
    assert tunnelled(server, "GET", "prepared/transform_fn/saved_model.pb")
    assert tunnelled(server, "POST", "trained/model/saved_model.pb")

    local = liftline.uplift.run(trial.table, **trial.options, model="plain", epochs=2, out=tmp_path / "local")
    there, here = (
        liftline.uplift.score(model, trial.table, out=tmp_path / name, beam_args=["--no_auth"]).scores
        for name, model in (("there", "gs://shop/trained/model"), ("here", local.folder))
    )
    pd.testing.assert_series_equal(there.uplift, here.uplift, atol=1e-4)
