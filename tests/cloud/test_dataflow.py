import json
import signal
import zipfile

import pandas as pd
import pyarrow.parquet as pq
import pytest
from apache_beam.portability.api import beam_runner_api_pb2

import liftline
from liftline.errors import Failure, UsageError
from liftline.runtime import dry_run, runners

CLICKS = {"user": "user", "item": "item"}
GPU = "worker_accelerator=type:nvidia-l4;count:1;install-nvidia-driver"


@pytest.fixture(scope="module")
def clicks():
    return liftline.simulate.clicks(200, 100, 1500).table


def step_names(graph):
    return " ".join(step.unique_name for step in graph.components.transforms.values())


def test_the_request_has_the_graph_the_package_the_image_and_the_machines(dataflow, clicks, tmp_path, capfd):
    dataflow.beam_args += ["--sdk_container_image=example/liftline:1", "--machine_type=g2-standard-4"]
    dataflow.beam_args += [f"--dataflow_service_options={GPU}", f"--staging_location={tmp_path}"]
    remote = liftline.recs.propensities(clicks, **CLICKS, out=tmp_path / "out", **dataflow.options)
    local = liftline.recs.propensities(clicks, **CLICKS, out=tmp_path / "local", quiet=True)
    pd.testing.assert_frame_equal(remote.propensities, local.propensities)

    (request,), (graph,) = dataflow.requests, dataflow.graphs
    environment, (pool,) = request["environment"], request["environment"]["workerPools"]
    assert request["name"].startswith("liftline-recs-propensities-")
    assert "ReadTable" in step_names(graph) and "CountClicks" in step_names(graph)
    assert pool["machineType"] == "g2-standard-4"
    assert [each["containerImage"] for each in pool["sdkHarnessContainerImages"]] == ["example/liftline:1"]
    assert environment["serviceOptions"] == [GPU]
    assert "no_use_multiple_sdk_containers" in environment["experiments"]
    (wheel,) = [each["name"] for each in pool["packages"] if each["name"].endswith(".whl")]
    assert "liftline/transforms/io.py" in zipfile.ZipFile(tmp_path / wheel).namelist()
    for each in graph.components.environments.values():
        assert beam_runner_api_pb2.DockerPayload.FromString(each.payload).container_image == "example/liftline:1"
    link = "https://console.cloud.google.com/dataflow/jobs/europe-west1/job-1?project=my-shop"
    assert f"Dataflow job job-1: {link}" in capfd.readouterr().err


def test_the_wheel_asks_for_the_versions_that_are_here(tmp_path):
    wheel = zipfile.ZipFile(runners.build_wheel(str(tmp_path)))
    (metadata,) = [wheel.read(name).decode() for name in wheel.namelist() if name.endswith("METADATA")]
    assert f"Requires-Dist: pandas=={pd.__version__}" in metadata
    assert "pytest" not in metadata
    assert "liftline/report/templates/base.html" in wheel.namelist()


@pytest.mark.slow
def test_an_uplift_run_and_what_follows_it_submit_the_planned_jobs(dataflow, tmp_path):
    trial, run = liftline.simulate.trial(4000), tmp_path / "run"
    result = liftline.uplift.run(trial.table, **trial.options, model="plain", epochs=1, out=run, **dataflow.options)
    assert len(result.scores) == 4000
    assert len(dataflow.requests) == len(dry_run.BEAM_JOBS["uplift run"])
    liftline.uplift.score(run, trial.table, out=tmp_path / "scores", **dataflow.options)
    liftline.uplift.target(run, trial.table, value=9, count=50, out=tmp_path / "targets", **dataflow.options)
    design = {name: value for name, value in trial.options.items() if name != "features"}
    liftline.uplift.evaluate(trial.table, **design, score="past_spend", out=tmp_path / "judged", **dataflow.options)
    parts = ["CheckTrial", "PrepareTrial", "EvaluateUplift", "ScoreUplift", "Allocate", "EvaluateUplift"]
    assert [part in step_names(graph) for part, graph in zip(parts, dataflow.graphs, strict=True)] == [True] * 6
    assert "my-shop" not in json.dumps(result.record.settings)


def test_a_recommendation_run_and_what_follows_it_submit_the_planned_jobs(dataflow, clicks, tmp_path):
    run = tmp_path / "run"
    users = liftline.recs.run(clicks, **CLICKS, model="popularity", out=run, **dataflow.options).lists["user"].nunique()
    assert len(dataflow.requests) == len(dry_run.BEAM_JOBS["recs run"])
    assert len(liftline.recs.recommend(run, k=3, out=tmp_path / "lists", **dataflow.options).lists) == 3 * users
    liftline.recs.evaluate(run, out=tmp_path / "judged", **dataflow.options)
    parts = ["PackClicks", "EvaluateLists", "Recommend", "EvaluateLists"]
    assert [part in step_names(graph) for part, graph in zip(parts, dataflow.graphs, strict=True)] == [True] * 4


def test_an_incremental_run_submits_the_planned_jobs(dataflow, tmp_path):
    shop = liftline.simulate.shop("hits", users=300, items=40, showings=5000, hits=5, browsed=6.0, tastes=3)
    options = shop.options | dataflow.options | {"factors": 2, "k": 3}
    result = liftline.recs.incremental(shop.shown, shop.outcomes, **options, out=tmp_path)
    assert len(result.lists) == 3 * result.record.rows["users"]
    assert len(dataflow.requests) == len(dry_run.BEAM_JOBS["recs incremental"])
    before, after = map(step_names, dataflow.graphs)
    assert "PackImpressions" in before and "EvaluateImpressions" in after and "Recommend" in after


@pytest.mark.parametrize(
    ("outcome", "told"),
    [
        (("JOB_STATE_FAILED", "Out of quota."), r"(?s)Dataflow job job-1 failed: .*Out of quota"),
        (("JOB_STATE_CANCELLED", None), r"Dataflow job job-1 .*CANCELLED"),
    ],
)
def test_a_job_that_does_not_succeed_publishes_nothing(dataflow, clicks, tmp_path, outcome, told):
    dataflow.outcome = outcome
    with pytest.raises(Failure, match=told) as failure:
        liftline.recs.propensities(clicks, **CLICKS, out=tmp_path / "out", **dataflow.options)
    assert failure.value.exit_code == 1
    assert not (tmp_path / "out").exists()


def test_a_mistake_found_by_a_worker_is_the_users(dataflow, tmp_path):
    blanks = pd.DataFrame({"user": ["a", ""], "item": ["", "b"]})
    with pytest.raises(UsageError, match=r"^No row has both a 'user' and a 'item'\.$"):
        liftline.recs.propensities(blanks, **CLICKS, out=tmp_path / "out", **dataflow.options)


def test_a_refusal_is_told_and_a_passing_error_is_retried(dataflow, clicks, tmp_path):
    dataflow.refusals = [403, 503]
    with pytest.raises(UsageError, match=r"Dataflow refused the job: .*The mock says 403"):
        liftline.recs.propensities(clicks, **CLICKS, out=tmp_path / "out", **dataflow.options)
    assert len(liftline.recs.propensities(clicks, **CLICKS, out=tmp_path / "out", **dataflow.options).propensities)
    assert (dataflow.refusals, len(dataflow.requests)) == ([], 1)


def test_ctrl_c_cancels_the_job(dataflow, clicks, tmp_path, monkeypatch):
    def poll(name):
        if not dataflow.errors:
            dataflow.errors[name] = None
            signal.raise_signal(signal.SIGINT)
        return dataflow.jobs[name]

    monkeypatch.setattr(dataflow, "poll", poll)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    with pytest.raises(KeyboardInterrupt):
        liftline.recs.propensities(clicks, **CLICKS, out=tmp_path / "out", **dataflow.options)
    assert dataflow.jobs["job-1"]["currentState"] in ("JOB_STATE_CANCELLED", 5)


def test_a_local_path_is_refused_before_a_real_submission_and_noted_in_a_dry_run(clicks, tmp_path, no_sockets):
    pq.write_table(clicks, path := tmp_path / "clicks.parquet")
    options = CLICKS | {"runner": "dataflow", "beam_args": ["--project=my-shop", "--region=europe-west1"]}
    with pytest.raises(UsageError, match=f"workers cannot reach {tmp_path}/out"):
        liftline.recs.run(path, out=tmp_path / "out", **options)
    plan = str(liftline.recs.run(path, out=tmp_path / "out", dry_run=True, **options))
    assert f"Note: Dataflow's workers cannot reach {path}." in plan
    assert "Beam jobs: 2" in plan and "CountClicks" in plan and "Staged: liftline-" in plan
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("runner", ["direct", "flink", "dataflow"])
def test_a_dry_run_on_a_bucket_contacts_nothing(runner, finished, no_sockets):
    where = {"runner": runner, "beam_args": ["--project=my-shop", "--region=europe-west1"], "dry_run": True}
    where["out"] = "gs://shop/out"
    trial = {"treatment": "arm", "control": "none", "outcome": "bought", "features": "age,f*"}
    plan = str(liftline.uplift.run("gs://shop/trial/*.parquet", **trial, **where))
    assert "CheckTrial" in plan and "gs://shop/trial/*.parquet was not opened" in plan
    assert "ScoreUplift" in str(liftline.uplift.score(finished.folder, "gs://shop/people", **where))
    assert "No job was built" in str(liftline.uplift.score("gs://shop/run", "gs://shop/people", **where))


@pytest.mark.parametrize(
    ("beam_args", "told"),
    [([], "needs a project"), (["--project=12345", "--region=r"], "Invalid Project ID")],
)
def test_a_dry_run_validates_the_options(clicks, beam_args, told, no_sockets):
    with pytest.raises(UsageError, match=told):
        liftline.recs.run(clicks, **CLICKS, out="gs://shop/out", runner="dataflow", beam_args=beam_args, dry_run=True)
