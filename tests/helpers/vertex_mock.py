"""The part of Vertex AI's REST API that Liftline uses, on loopback."""

import http.server
import json
import os
import urllib.parse
from unittest import mock

from clouds import JsonHandler
from liftline.devices import GPUS_VARIABLE
from liftline.trainer import task


class Vertex(http.server.ThreadingHTTPServer):
    """A job runs its task in this process when it is polled for the second time.

    `faults` holds, for "list", "create", "get" and "cancel", the statuses with which to answer the next such calls.
    With `lacks_gpus`, the task is told of the job's GPUs, and so looks for them on this machine.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.endpoint = f"http://localhost:{self.server_port}"
        self.jobs, self.calls, self.faults, self.authorised = [], [], {}, False
        self.makes_despite_fault, self.outcome = False, None
        self.lacks_gpus, self.fault_message = False, None

    def advance(self, job):
        if job["state"] == "JOB_STATE_QUEUED":
            job["state"] = "JOB_STATE_RUNNING"
        elif job["state"] == "JOB_STATE_RUNNING":
            container = job["jobSpec"]["workerPoolSpecs"][0]["containerSpec"]
            gpus = {each["name"]: each["value"] for each in container["env"] if each["name"] == GPUS_VARIABLE}
            with mock.patch.dict(os.environ, gpus if self.lacks_gpus else {}):
                job |= self.outcome or _run(container["args"])


def _run(arguments):
    try:
        task.main(arguments)
    except SystemExit as ended:
        return {"state": "JOB_STATE_FAILED", "error": {"code": 3, "message": f"The replica exited with {ended.code}."}}
    return {"state": "JOB_STATE_SUCCEEDED"}


class _Handler(JsonHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        path, server = urllib.parse.urlparse(self.path).path.removeprefix("/v1/"), self.server
        fault = self._note("cancel" if path.endswith(":cancel") else "create")
        if path.endswith(":cancel"):
            if not fault:
                self._job(path.removesuffix(":cancel"))["state"] = "JOB_STATE_CANCELLED"
            return self._answer({}, fault)
        job = body | {"name": f"{path}/{len(server.jobs) + 1}", "state": "JOB_STATE_QUEUED"}
        if not fault or server.makes_despite_fault:
            server.jobs.append(job)
        return self._answer(job, fault)

    def do_GET(self):
        url = urllib.parse.urlparse(self.path)
        if url.path.endswith("/customJobs"):
            (wanted,) = urllib.parse.parse_qs(url.query)["filter"]
            found = [job for job in self.server.jobs if wanted == f'display_name="{job["displayName"]}"']
            return self._answer({"customJobs": found}, self._note("list"))
        job, fault = self._job(url.path.removeprefix("/v1/")), self._note("get")
        if not fault:
            self.server.advance(job)
        return self._answer(job, fault)

    def _job(self, name):
        return next(job for job in self.server.jobs if job["name"] == name)

    def _note(self, call):
        self.server.calls.append(call)
        self.server.authorised |= "Authorization" in self.headers
        return (self.server.faults.get(call) or [None]).pop(0)

    def _answer(self, body, fault):
        message = self.server.fault_message or f"Fault {fault}."
        self.answer({"error": {"code": fault, "message": message}} if fault else body, fault or 200)
