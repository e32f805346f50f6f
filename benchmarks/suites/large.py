"""`merge` of a base that is read from disk, being too large for the page cache. It needs 68 GB."""

from __future__ import annotations

import shutil

from benchmarks import models
from benchmarks.harness import Bench, target
from benchmarks.suites import buckets
from benchmarks.suites.merge import beside_copy


def run(bench: Bench) -> None:
    commands = beside_copy(bench, models.base(bench, "11B"), models.adapter(bench, "11B"))
    times = bench.compare("merge: 11B base, r=16", commands, once=list(commands))
    target("peak MB", times["adapterctl"].megabytes, at_most=100)
    shutil.rmtree(bench.output)
    buckets.run_large(bench)
