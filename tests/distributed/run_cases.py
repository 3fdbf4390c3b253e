"""What each rank of the `ranks` fixture runs: the cases of a test file, in order."""

import importlib.util
import pickle
import sys
import time
import traceback
from pathlib import Path

import sampan as sp
from sampan.distributed import world

GRACE = 20  # seconds for the other ranks to end a case that has failed on this one


def run_cases(path):
    everyone, folder = world().split(0), Path.cwd()  # a group that no case can leave in disorder
    spec = importlib.util.spec_from_file_location(Path(path).stem, path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    for name, case in list(vars(module).items()):
        if not name.startswith("case_"):
            continue
        sp.manual_seed(0)
        try:
            outcome, error = pickle.dumps((case(), None)), None
        except Exception:
            error = traceback.format_exc()
            outcome = pickle.dumps((None, error))
        (folder / f"{name}.{everyone.rank}.pickle").write_bytes(outcome)
        meeting, deadline = everyone._start_barrier(), time.monotonic() + GRACE
        while error and not meeting.is_done():
            if time.monotonic() > deadline:
                print(f"{name} failed on rank {everyone.rank}:", error, file=sys.stderr, flush=True)
                everyone.communicator.Abort(1)
            time.sleep(0.01)
        meeting.wait()


if __name__ == "__main__":
    run_cases(sys.argv[1])
