"""The command that measures the cost model's inputs, on a tiny network. No time is judged."""

import json
import os
from pathlib import Path

from benchmarks import projection

SCRIPT = """
import numpy as np
import sampan as sp
from benchmarks import calibration

def tiny(ranks):
    batch = np.ones((2 * ranks, 5), np.float32), np.zeros(2 * ranks, np.int64)
    return calibration.Job(sp.nn.Linear(5, 3), batch, batch_dim=0)

calibration.JOBS = {"tiny": tiny}
calibration.median_seconds = lambda work, group, repeats: (work(), next(times))[1]
times = iter([1e-3, *(2e-5 + size * 1e-9 for size in calibration.SIZES)])
calibration.main()
"""


def test_it_finds_the_buckets_and_writes_what_a_projection_reads(launch, tmp_path):
    file = tmp_path / "measured.json"
    paths = os.pathsep.join([str(Path(__file__).parents[2]), os.getenv("PYTHONPATH", "")])
    options = "--rounds=1", "--steps=2", f"--json={file}"
    job = launch(2, "-c", SCRIPT, *options, SAMPAN_CC="none", PYTHONPATH=paths)
    assert job.returncode == 0, job.stderr
    assert job.stdout.startswith("2 ranks: latency 10.0 µs")
    assert job.stdout.count("| `tiny` |") == 1
    assert json.loads(file.read_text())["steps"]["tiny"]["buckets"] == [
        4 * (15 + 3 + 1)
    ]  # the loss
    assert "`tiny`" in projection.table(projection.read(file, projection.NETWORKS, None))
