"""One table of training patterns on every route of the gradients, each against one process in float64."""

import pytest
from support import BACKEND, gpu_ranks, needs_gpu
from training.gradients.patterns import PATTERNS, check
from training.helpers import ROUTES, SMALL_BUCKETS, start

# Each parameter has a bucket of its own, which leaves while the backward pass is still running.
OPTIONS = {"buckets": SMALL_BUCKETS, "bucket-views": {**SMALL_BUCKETS, "gradient_as_bucket_view": True}}


@pytest.fixture(scope="module", params=[*ROUTES, *OPTIONS] if BACKEND == "gloo" else ROUTES)
def route(request, rank_pools):
    ranks = start(rank_pools, 3 if BACKEND == "gloo" else 2, "backend" if request.param in OPTIONS else request.param)
    return ranks, OPTIONS.get(request.param, {})


@pytest.mark.every_backend
@pytest.mark.parametrize("name", PATTERNS)
def test_pattern(route, name):
    if BACKEND == "xla" and name.startswith(("sparse", "checkpoints")):
        pytest.skip("XLA has no sparse tensors, and torch's checkpoint does not take its tensors")
    ranks, options = route
    ranks.run(check, name, options)


@pytest.fixture(scope="module", params=["nccl", "gloo"])
def on_gpus(request, rank_pools):
    return gpu_ranks(rank_pools, 2, request.param)


@pytest.mark.cuda
@needs_gpu
@pytest.mark.parametrize("name", PATTERNS)
def test_pattern_on_gpus(on_gpus, name):
    for options in ({}, *OPTIONS.values()):
        on_gpus.run(check, name, options)
