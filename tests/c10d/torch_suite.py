"""Runs the distributed tests in torch's wheel, each on new ranks, and prints their outcomes as JSON.

python torch_suite.py compmodel|replaced|gloo FOLDER [NAME ...]

`replaced` is compmodel under gloo's name, as in `compmodel run`. The ranks are forked, where torch's own runner would
import everything again for each test.
"""

import json
import multiprocessing
import os
import shutil
import sys
import time
from pathlib import Path

MODE, FOLDER, *NAMES = sys.argv[1:]
RANKS, SECONDS = 3, 60
os.environ |= {"BACKEND": "compmodel" if MODE == "compmodel" else "gloo", "WORLD_SIZE": str(RANKS), "TEMP_DIR": FOLDER}


def load():
    """torch's decorators read the environment and the table of features as the suite is imported."""
    import torch._dynamo  # noqa: F401 (once, and not in each rank)
    from torch.testing._internal import common_distributed

    from compmodel.c10d.registration import replace_gloo

    for feature in ("ddp", "subgroup", "plugin"):
        common_distributed.DistTestCases.backend_feature[feature].add("compmodel")
    if MODE == "replaced":
        replace_gloo()
    from torch.testing._internal.distributed import distributed_test

    distributed_test.INIT_METHOD = f"file://{FOLDER}/second store"
    # With gloo in these, the tests would look for profiler events that are named after it.
    distributed_test.PROFILING_SUPPORTED_BACKENDS.clear()
    distributed_test.SEND_RECV_PROFILING_SUPPORTED_BACKENDS.clear()
    suite = type("Suite", (distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase), {})
    return suite, {skip.exit_code for skip in common_distributed.TEST_SKIPS.values()}


def rank_main(suite, rank, name, pipe):
    os.dup2(os.open(f"{FOLDER}/log{rank}", os.O_WRONLY | os.O_CREAT), 2)
    os.dup2(2, 1)
    suite._run(rank, name, f"{FOLDER}/store", pipe)


def outcome(suite, skips, name):
    if getattr(getattr(suite, name), "__unittest_skip__", False):
        return "skipped"
    shutil.rmtree(FOLDER, ignore_errors=True)
    for part in ("barrier", "test_dir"):
        Path(FOLDER, part).mkdir(parents=True)
    context = multiprocessing.get_context("fork")
    pipes = [context.Pipe() for _ in range(RANKS)]
    ranks = [context.Process(target=rank_main, args=(suite, rank, name, pipes[rank][1])) for rank in range(RANKS)]
    for rank in ranks:
        rank.start()
    end = time.monotonic() + SECONDS
    while None in (codes := [rank.exitcode for rank in ranks]) and not any(codes) and time.monotonic() < end:
        time.sleep(0.01)
    for rank in ranks:
        rank.kill()
        rank.join()
    if codes == [0] * RANKS or skips.intersection(codes):
        return "skipped" if any(codes) else "passed"
    return f"exit codes {codes}\n" + "".join(Path(FOLDER, f"log{rank}").read_text()[-1500:] for rank in range(RANKS))


if __name__ == "__main__":
    suite, skips = load()
    names = NAMES or [name for name in dir(suite) if name.startswith("test_")]
    print(json.dumps({name: outcome(suite, skips, name) for name in names}))
