"""Stand-ins for Google's services and for S3, on loopback."""

import contextlib
import http.server
import json
import os
import threading
import urllib.parse

from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.portability import python_urns
from apache_beam.portability.api import beam_runner_api_pb2
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from cloud_storage import CloudStorage

from liftline import storage
from support import free_port


class Dataflow(http.server.ThreadingHTTPServer):
    """Keeps each request, and runs the staged graph in this process, so that a command goes on to its next job."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _DataflowHandler)
        self.requests, self.graphs, self.jobs, self.errors = [], [], {}, {}
        self.refusals = []  # statuses with which to answer the next submissions
        self.outcome = None  # a state, and an error, with which jobs end without being run
        self.repeats = 0  # further attempts at every bundle, whose outputs are dropped

    def create(self, request):
        self.requests.append(request)
        job = {"id": f"job-{len(self.requests)}", "name": request["name"], "currentState": "JOB_STATE_RUNNING"}
        graph = storage.read(request["environment"]["sdkPipelineOptions"]["options"]["pipelineUrl"])
        self.graphs.append(beam_runner_api_pb2.Pipeline.FromString(graph))
        self.jobs[job["id"]] = job
        return job

    def poll(self, name):
        job = self.jobs[name]
        if job["currentState"] == "JOB_STATE_RUNNING":
            job["currentState"], self.errors[name] = self.outcome or _run(self.graphs[-1], self.repeats)
            return job | {"currentState": "JOB_STATE_RUNNING"}
        return job


def _run(graph, repeats):
    local = beam_runner_api_pb2.Pipeline.FromString(graph.SerializeToString())
    for environment in local.components.environments.values():
        environment.urn, environment.payload = python_urns.EMBEDDED_PYTHON, b""
    try:
        FnApiRunner(bundle_repeat=repeats).run_via_runner_api(local, PipelineOptions([]))
    except Exception as error:
        return (
            "JOB_STATE_FAILED",
            f"Traceback (most recent call last):\n{type(error).__module__}.{type(error).__name__}: {error}",
        )
    return "JOB_STATE_DONE", None


class JsonHandler(http.server.BaseHTTPRequestHandler):
    def answer(self, content, status=200):
        body = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


class _DataflowHandler(JsonHandler):
    def do_POST(self):
        request = self._body()
        if self.server.refusals:
            status = self.server.refusals.pop(0)
            self.answer({"error": {"code": status, "message": f"The mock says {status}."}}, status)
        else:
            self.answer(self.server.create(request))

    def do_GET(self):
        name, _, messages = self._job.partition("/")
        if not messages:
            return self.answer(self.server.poll(name))
        error = {"messageImportance": "JOB_MESSAGE_ERROR", "messageText": self.server.errors.get(name)}
        return self.answer({"jobMessages": [error | {"time": "2027-01-01T00:00:00Z"}] if error["messageText"] else []})

    def do_PUT(self):
        self.server.jobs[self._job]["currentState"] = self._body()["requestedState"]
        self.answer({})

    @property
    def _job(self):
        return urllib.parse.urlparse(self.path).path.partition("/jobs/")[2]

    def _body(self):
        return json.loads(self.rfile.read(int(self.headers["Content-Length"])))


@contextlib.contextmanager
def serving(server):
    with server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@contextlib.contextmanager
def cloud_storage(patch, delay=0.0):
    """An emulator of Cloud Storage, in which every bucket exists."""
    with serving(CloudStorage(delay)) as server:
        for name, value in server.environment.items():
            patch.setenv(name, value)
        with storage.opened_with(["--no_auth"]):
            yield server


@contextlib.contextmanager
def bucket(patch):
    """The path of an empty bucket in that emulator."""
    with cloud_storage(patch):
        yield "gs://shop"


@contextlib.contextmanager
def third_party_bucket(patch):
    """The same in a slower emulator, which others wrote."""
    from gcp_storage_emulator.server import create_server

    port = free_port()
    server = create_server("127.0.0.1", port, in_memory=True, default_bucket="shop")
    server.start()
    patch.setenv("DISABLE_GCS_PYTHON_CLIENT_OTEL_BUCKET_METADATA", "1")  # its threads would outlive the emulator
    patch.setenv("STORAGE_EMULATOR_HOST", f"http://127.0.0.1:{port}")
    try:
        with storage.opened_with(["--no_auth"]):
            yield "gs://shop"
    finally:
        server.stop()


@contextlib.contextmanager
def s3_bucket(patch):
    """The path of an empty bucket in moto's S3. With keys in the environment, boto3 looks for no others."""
    import boto3
    from moto.server import ThreadedMotoServer

    port = free_port()
    server = ThreadedMotoServer("127.0.0.1", port, verbose=False)
    server.start()
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        patch.delenv(name)
    environment = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": "testing",
        "AWS_SECRET_ACCESS_KEY": "testing",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }
    for name, value in environment.items():
        patch.setenv(name, value)
    session, name = boto3.session.Session(), f"shop-{port}"
    patch.setattr(boto3.session, "Session", lambda: session)  # Beam starts one for each request, which is slow
    session.client("s3").create_bucket(Bucket=name)
    try:
        with storage.opened_with([]):
            yield f"s3://{name}"
    finally:
        server.stop()
