"""The example DAG in a real Airflow, which `make test-airflow` installs."""

import datetime
import os
import pathlib
import subprocess
import sys

import pyarrow.parquet as pq

from nights import Shop, customers, date

ROOT = pathlib.Path(__file__).parents[2]
MANUAL_RUN = f"""
import runpy
runpy.run_path("{ROOT}/examples/scheduling/liftline_dag.py")["submit"].dag.test(logical_date=None)
"""


def test_the_dag_publishes_a_good_night_and_fails_on_a_bad_one(finished, tmp_path):
    shop = Shop(tmp_path, finished.folder)
    settings = {
        "AIRFLOW_HOME": tmp_path / "airflow",
        "AIRFLOW__CORE__DAGS_FOLDER": ROOT / "examples/scheduling",
        "AIRFLOW__CORE__LOAD_EXAMPLES": False,
        "LIFTLINE_PYTHON": sys.executable,
        "LIFTLINE_JOB": shop.file,
        "LIFTLINE_RETRIES": 0,
    }

    def airflow(*words, program="airflow"):
        environment = os.environ | {name: str(value) for name, value in settings.items()}
        command = [ROOT / ".venv-airflow/bin" / program, *words]
        return subprocess.run(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)

    assert airflow("db", "migrate").returncode == 0
    shop.deliver(2, customers(2))
    good = airflow("dags", "test", "liftline_nightly", date(2))
    assert good.returncode == 0, good.stdout
    assert "-m liftline.nights.submit --runner=DirectRunner" in good.stdout
    assert shop.latest.startswith(date(2)) and len(shop.served()) == 2000

    shop.deliver(3, customers(3, rows=300))
    bad = airflow("dags", "test", "liftline_nightly", date(3))
    assert bad.returncode != 0 and "There are 300 rows" in bad.stdout
    assert shop.latest.startswith(date(2)) and shop.status["state"] == "stopped"

    today = datetime.datetime.now(datetime.UTC).date()
    (folder := tmp_path / "in" / str(today)).mkdir(exist_ok=True)
    pq.write_table(customers(4), folder / "0.parquet")
    manual = airflow("-c", MANUAL_RUN, program="python")
    assert f"--date={today}" in manual.stdout and shop.status["date"] == str(today), manual.stdout
