import pytest
from training.helpers import ROUTES, start


@pytest.fixture(params=ROUTES)
def two(request, rank_pools):
    return start(rank_pools, 2, request.param)
