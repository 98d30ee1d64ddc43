"""Helpers that tests share."""

import fcntl
import functools
import itertools
import pickle
import socket
import struct
import tempfile

import apache_beam as beam
import numpy as np
import psutil

from liftline.aggregates import add
from liftline.runtime.engine import Engine
from liftline.stats.common.bins import quantile_edges
from liftline.stats.common.intervals import jackknife_buckets
from liftline.stats.uplift.curves import CURVE_BINS, CurveSums

SET_INTERFACE_FLAGS, UP = 0x8914, 1


def output_of(build):
    """The elements that `build(pipeline)` gives."""
    with tempfile.TemporaryDirectory() as work:  # pickled, since a test may look at more than a job's results hold
        pickled = beam.Map(pickle.dumps)
        return pickle.loads(Engine(work).run(lambda job: build(job) | beam.combiners.ToList() | pickled))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def bring_up_loopback():
    """In a new network namespace, it is down."""
    if not psutil.net_if_stats()["lo"].isup:
        with socket.socket() as any_socket:
            fcntl.ioctl(any_socket, SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", UP))


def has_only_loopback():
    return not any(interface.isup for name, interface in psutil.net_if_stats().items() if name != "lo")


def merged_every_way(summaries):
    """The total in every order, added from the left and from the right."""
    for order in itertools.permutations(summaries):
        yield functools.reduce(add, order)
        yield functools.reduce(lambda total, summary: add(summary, total), order)


def curve_sums(score, treated, outcome, ids=None, edges=None):
    score, outcome = np.asarray(score, float), np.asarray(outcome, float)
    edges = quantile_edges(score, CURVE_BINS, fine_tails=True) if edges is None else edges
    bucket = jackknife_buckets(np.arange(len(score)) if ids is None else ids)
    return CurveSums.from_rows(edges, score, np.asarray(treated, bool), outcome, bucket)


def sorted_gain(score, treated, outcome):
    """`gain` by its definition, with a global sort."""
    order = np.argsort(-score, kind="stable")
    treated, outcome = treated[order], outcome[order]
    n = np.flatnonzero(np.append(np.diff(score[order]) != 0, True)) + 1
    counts = [np.cumsum(arm)[n - 1] for arm in (treated, ~treated)]
    totals = [np.cumsum(arm * outcome)[n - 1] for arm in (treated, ~treated)]
    known = (counts[0] > 0) & (counts[1] > 0)
    height = n[known] * (totals[0][known] / counts[0][known] - totals[1][known] / counts[1][known])
    area = np.trapezoid(np.append(0, height), np.append(0, n[known]))
    return (area - height[-1] * len(score) / 2) / len(score) ** 2


def figure(result, metric, **where):
    """The one row of metrics.csv that matches."""
    rows = result.metrics
    for column, value in {"metric": metric, "slice": "all", **where}.items():
        rows = rows[rows[column] == value]
    assert len(rows) == 1, rows
    return rows.iloc[0]
