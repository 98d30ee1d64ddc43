"""What the launcher does before a cluster has a job."""

import apache_beam as beam
import pytest
import tensorflow as tf
import tensorflow_transform as tft
import tensorflow_transform.beam as tft_beam
from apache_beam.options.pipeline_options import WorkerOptions
from tensorflow_transform.tf_metadata.dataset_metadata import DatasetMetadata

import liftline
from liftline.runtime.runners import Runner, pipeline
from liftline.transforms.preprocessing import transform_context

pytestmark = pytest.mark.usefixtures("no_sockets")


def preprocess(inputs):
    return {"token": tft.compute_and_apply_vocabulary(inputs["word"])}


def test_only_workers_open_tf_transforms_folder():
    """TensorFlow has no such file system, so it would fail on any access, as it does with unusable credentials."""
    folder, job = "s3://shop/prepared/_tft", pipeline()
    metadata = DatasetMetadata.from_feature_spec({"word": tf.io.FixedLenFeature([], tf.string)})
    with transform_context(folder, ()):
        _ = (job | beam.Create([{"word": "a"}]), metadata) | tft_beam.AnalyzeDataset(preprocess)

    class Folders(beam.pipeline.PipelineVisitor):
        def enter_composite_transform(self, node):
            found.add(getattr(node.transform, "_base_temp_dir", None))

    found = set()
    job.visit(Folders())
    assert found == {None, folder}


def test_dataflow_gpus_need_an_image_with_cuda():
    beam_args = ["--project=my-shop", "--region=r", "--dataflow_service_options=worker_accelerator=type:nvidia-l4"]
    with pytest.raises(liftline.UsageError, match="--sdk_container_image"):
        liftline.uplift.score(
            "gs://shop/run", "gs://shop/a", out="gs://shop/out", runner="dataflow", beam_args=beam_args, dry_run=True
        )


def dataflow_options(tmp_path, *beam_args):
    runner = Runner("dataflow", ("--project=my-shop", "--region=r", *beam_args))
    return runner.job_options("job", "gs://shop/work", str(tmp_path), dry_run=True).view_as(WorkerOptions)


@pytest.mark.parametrize(
    ("given", "machine_type"),
    [
        ([], "e2-highmem-2"),
        (["--worker_machine_type=n2-standard-8"], "n2-standard-8"),
        (["--dataflow_service_options=enable_prime"], None),
        (
            ["--dataflow_service_options=worker_accelerator=type:nvidia-tesla-t4", "--sdk_container_image=a"],
            "n1-highmem-4",
        ),
    ],
)
def test_dataflow_workers_get_enough_memory_unless_the_user_chose(tmp_path, given, machine_type):
    assert dataflow_options(tmp_path, *given).machine_type == machine_type


def test_workers_without_public_addresses_need_an_image_or_a_way_to_pypi(tmp_path):
    with pytest.raises(liftline.UsageError, match=r"cannot install TensorFlow.*--sdk_container_image"):
        dataflow_options(tmp_path, "--no_use_public_ips")
    for way in ("--sdk_container_image=example/liftline:1", "--workers_reach_pypi"):
        assert dataflow_options(tmp_path, "--no_use_public_ips", way).use_public_ips is False
