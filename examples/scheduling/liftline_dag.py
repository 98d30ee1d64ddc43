"""An Airflow DAG for `liftline nightly`. Paths in the job file must be absolute, or in a bucket.

For Dataflow, set `runner="DataflowRunner"` and the operator's `dataflow_config`.
"""

import datetime
import os
import shlex

from airflow.providers.apache.beam.operators.beam import BeamRunPythonPipelineOperator
from airflow.providers.standard.operators.bash import BashOperator
from airflow.sdk import DAG

PYTHON = os.environ.get("LIFTLINE_PYTHON", "/srv/shop/.venv/bin/python")  # of an environment that has Liftline
JOB = os.environ.get("LIFTLINE_JOB", "/srv/shop/job.toml")
RETRIES = int(os.environ.get("LIFTLINE_RETRIES", "10"))  # for input that is late
DATE = "{{ (dag_run.logical_date or dag_run.run_after) | ds }}"  # a manual run may have no logical date, and so no `ds`


def step(name: str, retries: int) -> BashOperator:
    """Return the task that runs one step of the night."""
    command = shlex.join([PYTHON, "-m", "liftline", "nightly", JOB, "--step", name])
    return BashOperator(task_id=name, bash_command=f"{command} --date {DATE}", retries=retries)


with DAG(
    "liftline_nightly",
    schedule="0 2 * * *",
    start_date=datetime.datetime(2027, 1, 1, tzinfo=datetime.UTC),
    catchup=False,
    default_args={"retry_delay": datetime.timedelta(minutes=30)},
):
    submit = BeamRunPythonPipelineOperator(
        task_id="submit",
        runner="DirectRunner",
        py_interpreter=PYTHON,
        py_options=["-m"],
        py_file="liftline.nights.submit",
        pipeline_options={"job": JOB, "date": DATE},
        retries=RETRIES,
    )
    step("retrain", RETRIES) >> submit >> step("publish", retries=0)
