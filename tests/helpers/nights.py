"""A shop that scores every night, and nights that run in processes of their own and meet with accidents."""

import errno
import itertools
import json
import multiprocessing
import os
import resource
import signal
import sys

import pandas as pd
import pyarrow.parquet as pq

import liftline
from liftline import cli

PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["liftline.nightly.run", "liftline.uplift.scorer", "liftline.nightly.report"])


class Shop:
    """A job file in `folder`, with the means to deliver its input, run its nights and read what they publish."""

    def __init__(self, folder, model, job="uplift score", out=None, **more):
        self.folder, self.out, self.file = folder, out or folder / "published", folder / "job.toml"
        self.settings = {"job": job, "model": str(model), "data": f"{folder}/in/{{date}}/*", "out": str(self.out)}
        self.configure(**more)

    def configure(self, **changes):
        self.settings |= changes
        lines = [f"{name} = {json.dumps(value)}" for name, value in self.settings.items() if value is not None]
        self.file.write_text("\n".join(["[nightly]", *lines]))

    def deliver(self, day, table, files=1):
        folder = self.folder / "in" / date(day)
        folder.mkdir(parents=True, exist_ok=True)
        for old in folder.iterdir():
            old.unlink()
        for part in range(files):
            pq.write_table(table[part::files], folder / f"{part}.parquet")
        return folder

    def night(self, day, **options):
        return liftline.nightly(self.file, date=date(day), quiet=True, **options)

    def start(self, day, accident=None, *words):
        words = ["nightly", str(self.file), f"--date={date(day)}", "--quiet", *words]
        process = PROCESSES.Process(target=_run, args=(words, str(self.out), accident))
        process.start()
        return process

    @property
    def latest(self):
        return (self.out / "LATEST").read_text()

    @property
    def status(self):
        return json.loads((self.out / "status.json").read_text())

    def served(self, name="scores"):
        """What a campaign tool reads."""
        return pd.read_parquet(self.out / self.latest.strip() / name)


def date(day):
    return f"2027-01-{day:02}"


def customers(seed, rows=2000):
    return liftline.simulate.trial(rows, seed=seed).table.drop_columns(["group", "bought"])


def exit_code(process):
    process.join()
    return process.exitcode


def _run(words, out, accident):
    """An accident is a kind, and the number of the change to the published folder at which it strikes."""
    kind, number = accident or (None, None)
    changes = itertools.count()

    def strike(event, arguments):
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if not (writes or event in ("os.rename", "os.remove", "os.rmdir", "os.mkdir")) or out not in str(arguments[0]):
            return
        change = next(changes)
        if kind == "kill" and change == number:
            os.kill(os.getpid(), signal.SIGKILL)
        if kind == "full" and change >= number and writes:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    sys.addaudithook(strike)
    if kind == "timer":
        signal.setitimer(signal.ITIMER_PROF, number)  # ends the process, with no clean-up, after so much CPU time
    if kind == "limit":
        resource.setrlimit(resource.RLIMIT_FSIZE, (number, number))
    try:
        cli.main(words)
    finally:
        if kind == "count":
            sys.exit(next(changes))
