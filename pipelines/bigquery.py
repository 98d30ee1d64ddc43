"""The jobs that copy a BigQuery table to Parquet files, and results to BigQuery.

A command reads its input several times and a table's rows have no order, so all passes read one copy.
"""

import contextlib
import dataclasses
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import apache_beam as beam
import pyarrow.parquet as pq
from apache_beam.io.gcp import bigquery_tools
from apache_beam.io.gcp.internal.clients import bigquery
from apache_beam.options.pipeline_options import GoogleCloudOptions, PipelineOptions
from apitools.base.py.exceptions import HttpError, HttpForbiddenError, HttpNotFoundError

from liftline import storage
from liftline.errors import UsageError
from liftline.ingest import bigquery_rows
from liftline.ingest.table import Table
from liftline.runtime.engine import Engine
from liftline.transforms.io import ReadTable, WriteParquet

EXPORTED_OUTPUTS = ("scores", "targets", "assignments", "lists", "similar", "propensities")
ADDRESS = re.compile(r"(?:bq://)?((?:[\w.-]+\.[a-z]+:)?[a-z][a-z0-9-]*)[.:](\w+)(?:\.([\w-]*))?")
TABLE_FORM = "bq://PROJECT.DATASET.TABLE"
BATCH_ROWS = 20_000


@dataclasses.dataclass(frozen=True)
class BigQueryAddress:
    """A table in BigQuery, or a dataset with the prefix of some tables."""

    project: str
    dataset: str
    table: str

    @classmethod
    def parse(cls, text: str, expected: str) -> "BigQueryAddress":
        """Return the address that the user wrote. `expected` is the right form, for the message."""
        if not (match := ADDRESS.fullmatch(text)):
            raise UsageError(f"{text!r} is no place in BigQuery. Write it as {expected}.")
        return cls(*match.groups(""))

    @property
    def sql_name(self) -> str:
        """The name in standard SQL. `ADDRESS` admits no character that would end its quotes."""
        return f"{self.project}.{self.dataset}.{self.table}"

    def __str__(self) -> str:
        return f"{self.project}:{self.dataset}.{self.table}"


@dataclasses.dataclass(frozen=True)
class BigQueryIO:
    """Reads and writes a command's BigQuery tables, by Beam jobs on its engine."""

    engine: Engine
    beam_args: Sequence[str]
    overwrite: bool

    def fetch(self, data: str, folder: str) -> Table:
        """Copy the table `data` to Parquet files in `folder`, and return those."""
        address, staging = BigQueryAddress.parse(data, TABLE_FORM), self._staging()
        with _reporting_refusal(address):
            description = self._describe(address) if address.table else None
            if description is None:
                raise UsageError(f"BigQuery has no table {address}. Give it as {TABLE_FORM}.")
            if description.type not in ("TABLE", "SNAPSHOT"):
                raise UsageError(f"{address} is a view or an external table. Save its rows as a table, and give that.")
            schema = bigquery_rows.arrow_schema(bigquery_tools.table_schema_to_dict(description.schema)["fields"])
            # An export leaves out the rows that were streamed in lately. A query is billed, but it sees them.
            query = {"query": f"SELECT * FROM `{address.sql_name}`", "use_standard_sql": True}
            source = query if description.streamingBuffer else {"table": str(address)}
            rows = self.engine.run(
                lambda pipeline: (
                    pipeline
                    | beam.io.ReadFromBigQuery(**source, project=address.project, gcs_location=staging)
                    | beam.BatchElements(BATCH_ROWS, BATCH_ROWS)
                    | beam.Map(bigquery_rows.to_batch, schema)
                    | _Copy(folder)
                )
            )
        if not rows:
            raise UsageError(f"There are no rows in {data}.")
        files = enumerate(storage.find(folder))
        return Table(tuple(dataclasses.replace(file, name=f"<{data}>#{number}") for number, file in files))

    def claim(self, dataset: str, outputs: Collection[str]) -> None:
        """Raise now, before the work, for whatever would refuse its results."""
        for address in _addresses(dataset, outputs).values():
            self._staging()
            with _reporting_refusal(address):
                self._require_dataset(address)
                if self._describe(address) and not self.overwrite:
                    raise UsageError(f"BigQuery already has {address}. Choose another prefix, or pass --overwrite.")

    def refuse_to_replace(self, data: str, dataset: str, outputs: Collection[str]) -> None:
        """Raise if one of the `outputs` would be loaded into the input table `data`."""
        if BigQueryAddress.parse(data, TABLE_FORM) in _addresses(dataset, outputs).values():
            raise UsageError(f"The results would replace the input {data}. Choose another prefix in --to-bigquery.")

    def export(self, dataset: str, outputs: Collection[str], folder: str, files: Collection[str] | None = None) -> None:
        """Load the results in `folder`, from only its `files` if those are given.

        A result without rows leaves no table, so that no earlier rows pass for its own.
        """
        loads = []
        with _reporting_refusal(dataset, f" The results are complete in {folder}."):
            for name, address in _addresses(dataset, outputs).items():
                present = storage.files_under(storage.join(folder, name))
                own = [file for file in present if files is None or file.path.removeprefix(f"{folder}/") in files]
                if schema := _schema_if_filled(table := Table(tuple(own))):
                    loads.append((table, schema, address))
                elif self.overwrite and self._describe(address):
                    self._client()._delete_table(*dataclasses.astuple(address))  # private in Beam
            if loads:
                self.engine.run(lambda pipeline: self._load(pipeline, loads))

    def _load(self, pipeline: beam.Pipeline, loads: list[tuple[Table, Any, BigQueryAddress]]) -> beam.PCollection:
        for table, schema, address in loads:
            fields = bigquery_rows.table_fields(schema)
            _ = (
                pipeline
                | f"Read {address.table}" >> ReadTable(table, schema.names)
                | f"Rows of {address.table}" >> beam.FlatMap(bigquery_rows.to_rows, fields)
                | f"Load {address.table}"
                >> beam.io.WriteToBigQuery(
                    str(address),
                    schema={"fields": fields},
                    method="FILE_LOADS",
                    temp_file_format="AVRO",
                    custom_gcs_temp_location=self._staging(),
                    write_disposition="WRITE_TRUNCATE" if self.overwrite else "WRITE_EMPTY",
                    validate=False,
                )
            )
        return pipeline | "Loaded" >> beam.Create([len(loads)])

    def _staging(self) -> str:
        """Return the folder in Cloud Storage where BigQuery leaves and finds files."""
        given = PipelineOptions(list(self.beam_args)).view_as(GoogleCloudOptions).temp_location
        if not given and not self.engine.work.startswith("gs://"):
            raise UsageError(
                "BigQuery hands rows over through Cloud Storage. Put --out there, or end the command with "
                "`-- --temp_location gs://BUCKET/FOLDER`."
            )
        return str(given or storage.join(self.engine.work, "bigquery"))

    def _client(self) -> Any:
        return bigquery_tools.BigQueryWrapper(pipeline_options=PipelineOptions(list(self.beam_args)))

    def _require_dataset(self, address: BigQueryAddress) -> None:
        """Raise if there is no such dataset. A load makes its table, but not the dataset."""
        request = bigquery.BigqueryDatasetsGetRequest(projectId=address.project, datasetId=address.dataset)
        try:
            with contextlib.suppress(HttpForbiddenError):  # an account may write to a dataset that it cannot describe
                self._client().client.datasets.Get(request)
        except HttpNotFoundError as error:
            name = f"{address.project}:{address.dataset}"
            raise UsageError(f"BigQuery has no dataset {name}. Make it with `bq mk --dataset {name}`.") from error

    def _describe(self, address: BigQueryAddress) -> Any:
        """Return BigQuery's description of a table, or None if there is no such table."""
        with contextlib.suppress(HttpNotFoundError):
            return self._client().get_table(*dataclasses.astuple(address))
        return None


class _Copy(beam.PTransform):
    """Write batches, and give the number of their rows."""

    def __init__(self, folder: str) -> None:
        super().__init__()
        self._folder = folder

    def expand(self, batches: beam.PCollection) -> beam.PCollection:
        _ = batches | WriteParquet(self._folder)
        return batches | beam.Map(len) | beam.CombineGlobally(sum)


def _addresses(dataset: str, outputs: Collection[str]) -> dict[str, BigQueryAddress]:
    """Return the table for each of the `outputs` that is exported."""
    start = BigQueryAddress.parse(dataset, "PROJECT.DATASET or PROJECT.DATASET.PREFIX")
    return {name: dataclasses.replace(start, table=start.table + name) for name in EXPORTED_OUTPUTS if name in outputs}


def _schema_if_filled(table: Table) -> Any:
    """Return the Arrow schema of a table of results, or None if it has no rows."""
    for file in table.files:
        with storage.open_input(file.path) as raw:
            if (reader := pq.ParquetFile(raw)).metadata.num_rows:
                return reader.schema_arrow
    return None


@contextlib.contextmanager
def _reporting_refusal(place: object, reassurance: str = "") -> Iterator[None]:
    try:
        yield
    except (HttpError, RuntimeError) as error:
        # Beam reports a failed BigQuery job as a plain RuntimeError, which only its text tells from others.
        if not isinstance(error, HttpError) and "BigQuery job" not in str(error):
            raise
        reason = " ".join(str(getattr(error, "content", error)).split())[:400]
        raise UsageError(f"BigQuery refused the request for {place}: {reason}.{reassurance}") from error
