"""The launcher's side: training here, and on a mock of Vertex AI."""

import dataclasses
import os
import re
import shutil
import subprocess
import types
import zipfile
from pathlib import Path

import kubernetes_validate
import pytest
import vertex_mock
import yaml
from google.cloud.aiplatform_v1 import AcceleratorType

import clouds
import liftline
from liftline import progress, storage
from liftline.artifacts.click_files import SearchRecord
from liftline.config.options import settings_class
from liftline.config.settings import RecsModelSettings, TrainerSettings
from liftline.errors import Failure, UsageError
from liftline.runtime import engine, training, vertex_client
from liftline.runtime.vertex_job import VertexJob
from liftline.trainer import distribution
from liftline.uplift.settings import UpliftTrainSettings

CLOUD = ("--project=shop", "--region=europe-west4")
SUCCEEDED = {"state": "JOB_STATE_SUCCEEDED"}
CLICKS = liftline.simulate.clicks(200, 100, 1500).table


@settings_class
class Options(TrainerSettings, RecsModelSettings):
    pass


@pytest.fixture
def said(monkeypatch):
    monkeypatch.setattr(progress, "say", (lines := []).append)
    return lines


@pytest.fixture
def service(monkeypatch):
    monkeypatch.setattr(vertex_client, "POLL_SECONDS", 0)
    monkeypatch.setattr(vertex_client, "FIRST_WAIT_SECONDS", 0.001)
    with clouds.serving(vertex_mock.Vertex()) as server:
        yield server


def on_mock(service):
    return {"trainer": "vertex", "beam_args": CLOUD, "vertex_endpoint": service.endpoint}


@pytest.fixture
def on_vertex(service, prepared_clicks, tmp_path):
    def train(source=prepared_clicks, **given):
        options = Options(model="popularity", **on_mock(service), **given)
        return training.train(source, str(tmp_path / "out"), options, SearchRecord)

    return train


def test_vertex_gives_what_local_training_does(service, on_vertex, prepared_clicks, tmp_path, said):
    near = training.train(prepared_clicks, str(tmp_path / "near"), Options(model="popularity"), SearchRecord)
    far = on_vertex(vertex_workers=3, vertex_gpus=2, vertex_gpu="nvidia-l4", vertex_machine="g2-standard-24", seed=7)
    assert (far.chosen, far.metric) == (near.chosen, near.metric)
    assert (tmp_path / "out/model/published.npz").read_bytes() == (tmp_path / "near/model/published.npz").read_bytes()
    assert said[0].startswith("Training on this machine, with 1 ")
    assert "--vertex-workers 3 gains nothing" in said[1] and "--vertex-gpus 2 gains nothing" in said[2]
    assert said[3] == "Training on Vertex AI, shop in europe-west4: 1 x g2-standard-24 with 2 x NVIDIA_L4."
    assert said[4].startswith("Vertex AI job 1: https://") and said[5].startswith("Trained on 1 ")

    (job,) = service.jobs
    assert job["name"] == "projects/shop/locations/europe-west4/customJobs/1" and not service.authorised
    pools = job["jobSpec"]["workerPoolSpecs"]
    assert [int(pool["replicaCount"]) for pool in pools] == [1]
    machine = {"machineType": "g2-standard-24", "acceleratorType": AcceleratorType.NVIDIA_L4, "acceleratorCount": 2}
    assert all(pool["machineSpec"] == machine and "--seed=7" in pool["containerSpec"]["args"] for pool in pools)
    assert job["jobSpec"]["baseOutputDirectory"]["outputUriPrefix"] == str(tmp_path / "out")
    assert "liftline/trainer/task.py" in zipfile.ZipFile(next(tmp_path.glob("out/work/vertex/*.whl"))).namelist()


def test_uplift_gets_all_the_machines_that_it_asks_for(monkeypatch):
    monkeypatch.setattr(VertexJob, "_stage_wheel", lambda *_: "wheel")
    options = UpliftTrainSettings(run="gs://b/run", trainer="vertex", beam_args=CLOUD, vertex_workers=3)
    (line,) = training.check(options.run, options)
    pools = VertexJob(options).request("prepared", "out", {})["job_spec"]["worker_pool_specs"]
    assert ": 3 x " in line and [pool["replica_count"] for pool in pools] == [1, 2]


@pytest.mark.slow
def test_a_run_trains_on_vertex_and_goes_on_to_score(service, trial, trial_file, finished, tmp_path, capfd):
    where = {"trainer": "vertex", "vertex_project": "shop", "vertex_region": "us-east1"}
    run = liftline.uplift.run(trial_file, **trial.options, **where, vertex_endpoint=service.endpoint, out=tmp_path)
    assert run.metrics.equals(finished.metrics) and len(service.jobs) == 1
    assert "Training on Vertex AI, shop in us-east1" in capfd.readouterr().err
    assert sorted(os.listdir(tmp_path)) == sorted(os.listdir(finished.folder))


def test_local_training_works_on_a_bucket_that_tensorflow_cannot_reach(prepared_clicks, monkeypatch):
    with clouds.bucket(monkeypatch) as bucket:
        for file in storage.find(prepared_clicks):
            storage.write(f"{bucket}/prepared{file.path.removeprefix(prepared_clicks)}", storage.read(file.path))
        search = training.train(f"{bucket}/prepared", f"{bucket}/run", Options(model="popularity"), SearchRecord)
        assert search.chosen == "popularity" and storage.exists(f"{bucket}/run/model/published.npz")


def test_the_job_finds_its_code_in_the_bucket_and_paths_stay_text(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "write", lambda *_: None)
    out, options = "gs://b/it's $HOME; x", Options(trainer="vertex", beam_args=CLOUD)

    def container(options):
        request = VertexJob(options).request(f"{out}/prepared", out, {"seed": 1, "eta": None})
        return request["job_spec"]["worker_pool_specs"][0]["container_spec"]

    own, stock = container(dataclasses.replace(options, vertex_image="image")), container(options)
    wheel = own["env"][0]["value"]
    assert wheel.startswith("/gcs/b/it's $HOME; x/") and own["command"] == ["python", "-m", "liftline.trainer.task"]
    (tmp_path / "python").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    (tmp_path / "python").chmod(0o755)
    path = {"PATH": f"{tmp_path}:{os.defpath}"}
    words = subprocess.check_output(stock["command"] + stock["args"], env=path, text=True).splitlines()
    assert words[:3] == ["-m", "pip", "install"] and words[4] == wheel and "[and-cuda]==" in words[5]
    assert words[6:] == ["-m", "liftline.trainer.task", f"{out}/prepared", out, "--seed=1"]


def test_a_users_mistake_comes_back_as_the_same_message(on_vertex, prepared_clicks, tmp_path):
    source = shutil.copytree(prepared_clicks, tmp_path / "damaged")
    (source / "liftline.json").write_text("{}")
    with pytest.raises(UsageError) as near:
        training.train(str(source), str(tmp_path / "near"), Options(), SearchRecord)
    with pytest.raises(UsageError) as far:
        on_vertex(str(source))
    assert str(far.value) == str(near.value)


def test_a_failed_job_gives_its_reason(service, on_vertex):
    service.outcome = {"state": "JOB_STATE_FAILED", "error": {"code": 8, "message": "Out of memory."}}
    with pytest.raises(Failure, match=r"job 1 ended in the state FAILED\. Out of memory") as raised:
        on_vertex()
    assert not isinstance(raised.value, UsageError)
    service.outcome = SUCCEEDED
    with pytest.raises(Failure, match="without writing"):
        on_vertex()


def test_a_refusal_is_not_retried(service, on_vertex):
    service.faults = {"create": [403]}
    with pytest.raises(UsageError, match=r"refused the job: .*Fault 403\. Check"):
        on_vertex()
    assert service.calls == ["create"]


def test_missing_quota_is_told_at_once_and_a_rate_limit_is_waited_out(service, on_vertex):
    service.faults = {"create": [429]}
    service.fault_message = "The following quota metrics exceed quota limits: custom_model_training_nvidia_l4_gpus"
    with pytest.raises(UsageError, match=r"nvidia_l4_gpus\. Ask Google for that quota in europe-west4"):
        on_vertex()
    assert service.calls == ["create"]
    service.faults, service.fault_message = {"create": [429]}, "Quota exceeded for 'Job requests per minute'."
    assert on_vertex().chosen == "popularity"


def test_a_run_asks_vertex_before_any_beam_job(service, tmp_path, monkeypatch):
    monkeypatch.setattr(engine, "submit", lambda *_, **__: pytest.fail("a job was submitted"))
    service.faults = {"list": [403]}
    with pytest.raises(UsageError, match="Fault 403"):
        liftline.recs.run(CLICKS, user="user", item="item", out=tmp_path, **on_mock(service))


def refused(run, service, data, **options):
    """The folder that a run keeps when Vertex AI has no quota for it."""
    service.faults = {"create": [429]}
    with pytest.raises(UsageError, match=r"quota.*The prepared run was kept") as error:
        run(data, **options, **on_mock(service))
    return re.search(r" train (\S+)`", str(error.value))[1]


@pytest.mark.slow
def test_a_refused_run_is_kept_for_train_and_replaces_no_trained_one(service, tmp_path):
    options = {"user": "user", "item": "item", "out": tmp_path}
    assert refused(liftline.recs.run, service, CLICKS, **options) == str(tmp_path)
    lists = liftline.recs.train(tmp_path, model="popularity").lists
    beside = refused(liftline.recs.run, service, CLICKS, **options, overwrite=True)
    assert liftline.Result(str(tmp_path)).lists.equals(lists)
    assert liftline.recs.train(beside, model="popularity").lists.equals(lists)


@pytest.mark.slow
def test_a_refused_uplift_run_keeps_its_table_and_finishes_as_if_unbroken(service, trial, finished, tmp_path):
    kept = refused(liftline.uplift.run, service, trial.table, **trial.options, out=tmp_path)
    assert liftline.uplift.train(kept).metrics.equals(finished.metrics)


def test_a_job_that_finds_no_gpu_does_not_train_on_the_cpu(service, on_vertex, tmp_path):
    service.lacks_gpus = True
    with pytest.raises(UsageError, match=r"--vertex-gpus .* asks for 16 GPUs, but TensorFlow finds"):
        on_vertex(vertex_gpus=16, vertex_machine="a2-megagpu-16g", vertex_gpu="nvidia-tesla-a100")
    assert not (tmp_path / "out/model").exists()
    assert on_vertex(vertex_gpus=0).chosen == "popularity"


@pytest.mark.parametrize(
    ("given", "hardware"),
    [
        ({}, "g2-standard-8 with 1 x NVIDIA_L4"),
        ({"vertex_gpus": 4}, "g2-standard-48 with 4 x NVIDIA_L4"),
        ({"vertex_gpu": "nvidia-tesla-t4"}, "n1-standard-8 with 1 x NVIDIA_TESLA_T4"),
        ({"vertex_machine": "n1-highmem-16"}, "n1-highmem-16 with 1 x NVIDIA_TESLA_T4"),
    ],
)
def test_the_machine_and_its_gpus_suit_each_other(given, hardware):
    assert str(VertexJob(Options(trainer="vertex", beam_args=CLOUD, **given))).endswith(hardware)


def test_vertex_is_called_with_beams_credentials(monkeypatch):
    def beams(options):
        return types.SimpleNamespace(get_google_auth_credentials=lambda: options.impersonate_service_account)

    monkeypatch.setattr(vertex_client.auth, "get_service_credentials", beams)
    job = VertexJob(Options(trainer="vertex", beam_args=(*CLOUD, "--impersonate_service_account=trainer")))
    assert vertex_client._credentials(job) == "trainer"


@pytest.mark.parametrize("made", [False, True])
def test_transient_errors_neither_stop_a_job_nor_double_it(service, on_vertex, made):
    service.faults, service.makes_despite_fault = {"create": [503], "list": [503], "get": [500, 429]}, made
    assert on_vertex().chosen == "popularity"
    assert len(service.jobs) == 1 and not any(service.faults.values())


def test_a_long_outage_ends_clearly_and_says_what_may_still_run(service, on_vertex, monkeypatch, said):
    monkeypatch.setattr(vertex_client, "WAITING_SECONDS", 0)
    monkeypatch.setattr(vertex_client, "CANCELLING_SECONDS", 0)
    service.faults = {"get": [503], "cancel": [503]}
    with pytest.raises(Failure, match="does not answer"):
        on_vertex()
    assert "may still be running" in said[-1]


def test_ctrl_c_cancels_the_job(service, on_vertex, monkeypatch, said):
    def interrupted(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(vertex_client, "time", types.SimpleNamespace(sleep=interrupted))
    with pytest.raises(KeyboardInterrupt):
        on_vertex()
    assert service.jobs[0]["state"] == "JOB_STATE_CANCELLED" and said[-1] == "Vertex AI job 1 was cancelled."


@pytest.mark.parametrize(
    ("out", "given", "message"),
    [
        ("runs/a", {}, "cannot reach runs/a"),
        ("s3://b/a", {}, "cannot reach s3://b/a"),
        ("gs://b/a", {"checkpoints": "kept"}, "cannot reach kept"),
        ("gs://b/a", {"beam_args": ("--project=shop",)}, "needs a project and a region"),
        ("gs://b/a", {"vertex_region": "Europe West"}, "Give their ids"),
        ("gs://b/a", {"vertex_gpu": "tesla-t4"}, "Did you mean 'NVIDIA_TESLA_T4'"),
        ("gs://b/a", {"vertex_gpu": "nvidia-l4", "vertex_machine": "n1-standard-8"}, "only in g2 machines"),
        ("gs://b/a", {"vertex_gpu": "nvidia-tesla-a100"}, "Name one with --vertex-machine"),
        ("gs://b/a", {"vertex_gpus": 3}, "1, 2, 4 or 8"),
        ("gs://b/a", {"vertex_endpoint": "http://vertex.invalid"}, "must begin with https"),
        ("gs://b/a", {"trainer": "local", "checkpoints": "kept"}, "must both be local"),
    ],
)
def test_what_cannot_work_is_refused_before_any_job(out, given, message):
    with pytest.raises(UsageError, match=message):
        training.check(out, Options(**{"trainer": "vertex", "beam_args": CLOUD} | given))


def test_a_dry_run_only_notes_a_folder_out_of_reach():
    plan = training.check("runs/a", Options(trainer="vertex", beam_args=CLOUD, vertex_gpus=0, dry_run=True))
    where = "Training: on Vertex AI, shop in europe-west4: 1 x n1-standard-8"
    assert plan == [where, "Note: Vertex AI cannot reach runs/a."]


def test_the_kubernetes_job_fits_its_schema_and_names_its_own_pods():
    resources = list(yaml.safe_load_all((Path(__file__).parents[2] / "deploy/train-job.yaml").read_text()))
    for resource in resources:
        kubernetes_validate.validate(resource, "1.37", strict=True)
    service, _, job = resources
    pod, pods = job["spec"]["template"]["spec"], range(job["spec"]["completions"])
    config = pod["containers"][0]["env"][-1]["value"].replace("$(INDEX)", "1")
    port = service["spec"]["ports"][0]["port"]
    addresses = [f"{job['metadata']['name']}-{index}.{service['metadata']['name']}:{port}" for index in pods]
    assert distribution.parse_tf_config(config) == ({"worker": addresses}, 1)
    assert pod["subdomain"] == service["metadata"]["name"] and job["spec"]["parallelism"] == len(pods)
