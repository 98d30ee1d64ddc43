"""As much of BigQuery's REST API as Beam's connectors use to export and load tables, on loopback."""

import contextlib
import http.server
import json
import os
import re

import fastavro
from apache_beam.internal.gcp import auth
from apache_beam.io.gcp import bigquery_tools, gce_metadata_util
from google.auth.credentials import AnonymousCredentials

from clouds import JsonHandler, serving

AVRO = {
    "STRING": "string",
    "INTEGER": "long",
    "FLOAT": "double",
    "BOOLEAN": "boolean",
    "DATETIME": {"type": "string", "logicalType": "datetime"},
    "DATE": {"type": "int", "logicalType": "date"},
    "TIMESTAMP": {"type": "long", "logicalType": "timestamp-micros"},
    "NUMERIC": {"type": "bytes", "logicalType": "decimal", "precision": 38, "scale": 9},
}


class BigQuery(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.tables, self.jobs, self.refusal = {}, {}, None  # a table is its fields and its rows
        self.datasets = {"shop.out", "shop.data"}
        self.streamed = {}  # by table, the rows that only a query sees

    def query(self, job):
        name = re.fullmatch(r"SELECT \* FROM `(.+)`", job["query"])[1]
        if "destinationTable" in job:
            fields, rows = self.tables[name]
            self.tables[_name(job["destinationTable"])] = fields, rows + self.streamed[name]

    def extract(self, job):
        fields, rows = self.tables[_name(job["sourceTable"])]
        types = [
            {"type": "array", "items": AVRO[each["type"]]}
            if each.get("mode") == "REPEATED"
            else ["null", AVRO[each["type"]]]
            for each in fields
        ]
        columns = [{"name": each["name"], "type": kind} for each, kind in zip(fields, types, strict=True)]
        for shard in range(2):
            path = job["destinationUris"][0].replace("*", f"{shard:012}")
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with open(path, "wb") as file:
                fastavro.writer(file, {"type": "record", "name": "Root", "fields": columns}, rows[shard::2])

    def load(self, job):
        name, rows = _name(job["destinationTable"]), []
        if self.refusal or (name in self.tables and job["writeDisposition"] != "WRITE_TRUNCATE"):
            return self.refusal or f"Already Exists: {name}"
        for path in job["sourceUris"]:
            with open(path, "rb") as file:
                rows += fastavro.reader(file)
        self.tables[name] = job["schema"]["fields"], rows
        return None


def _name(table):
    return "{projectId}.{datasetId}.{tableId}".format(**table)


class _Handler(JsonHandler):
    def table(self):
        found = re.search(r"projects/([^/]+)/datasets/([^/]+)/tables/([^/?]+)", self.path)
        return found and ".".join(found.groups())

    def dataset(self):
        found = re.search(r"projects/([^/]+)/datasets/([^/?]+)(\?|$)", self.path)
        return found and f"{found[1]}.{found[2]}"

    def do_GET(self):
        if self.table() in self.server.tables:
            table = {"type": "TABLE", "numBytes": "1", "schema": {"fields": self.server.tables[self.table()][0]}}
            self.answer(table | ({"streamingBuffer": {}} if self.table() in self.server.streamed else {}))
        elif self.dataset() in self.server.datasets:
            self.answer({"labels": {}})
        elif found := re.search(r"/jobs/([^/?]+)", self.path):
            self.answer(self.server.jobs[found[1]])
        else:
            self.answer({"error": {"code": 404, "message": "Not found"}}, 404)

    def do_DELETE(self):
        self.server.datasets.discard(self.dataset())
        self.server.tables.pop(self.table(), None)
        self.answer({})

    def do_POST(self):
        job = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if "datasetReference" in job:
            self.server.datasets.add("{projectId}.{datasetId}".format(**job["datasetReference"]))
            self.answer(job)
            return
        (kind,) = job["configuration"].keys() & {"extract", "load", "query"}
        problem = getattr(self.server, kind)(job["configuration"][kind])
        job["status"] = {"state": "DONE"} | ({"errorResult": {"message": problem}} if problem else {})
        job["statistics"] = {"totalBytesProcessed": "1", "query": {}}
        self.server.jobs[job["jobReference"]["jobId"]] = job
        self.answer(job)

    def answer(self, content, status=200):
        assert "Authorization" not in self.headers
        super().answer(content, status)


@contextlib.contextmanager
def bigquery(patch):
    """Beam goes to the fake anonymously, and asks no metadata server who it is."""
    server = BigQuery()
    url = f"http://127.0.0.1:{server.server_port}/bigquery/v2/"
    patch.setattr(bigquery_tools, "get_bigquery_api_url", lambda *_: url)
    anonymous = auth._ApitoolsCredentialsAdapter(AnonymousCredentials())  # given None, the client would look for some
    patch.setattr(auth, "get_service_credentials", lambda *_: anonymous)
    patch.setattr(gce_metadata_util, "fetch_dataflow_job_id", lambda: "")
    patch.setenv("no_proxy", "127.0.0.1")
    with serving(server):
        yield server
