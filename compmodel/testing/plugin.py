"""The pytest plugin, which installing compmodel registers."""

import functools
from collections.abc import Callable, Iterator

import pytest

from compmodel.testing.ranks import Ranks


def pytest_configure(config: pytest.Config) -> None:
    """Declare the marker."""
    config.addinivalue_line("markers", "ranks(size=2, backend='gloo', shared_memory=True): set up the `ranks` fixture")


@pytest.fixture(scope="session")
def rank_pools() -> Iterator[Callable[[int, str], Ranks]]:
    """A function from a size and a backend to the `Ranks` that the whole test run shares."""
    made: list[Ranks] = []

    @functools.cache
    def pool(size: int, backend: str) -> Ranks:
        made.append(Ranks(size, backend))
        return made[-1]

    yield pool
    for ranks in made:
        ranks.close()


@pytest.fixture
def ranks(request: pytest.FixtureRequest, rank_pools: Callable[[int, str], Ranks]) -> Ranks:
    """Live ranks in a fresh job: `ranks.run(function, *args)` returns each one's result.

    There are two, on gloo. The marker `ranks` changes that, and so does an indirect parameter: a size, or a dict of the
    marker's keywords.
    """
    marker = request.node.get_closest_marker("ranks")
    options = {**dict(zip(("size", "backend"), marker.args, strict=False)), **marker.kwargs} if marker else {}
    parameter = getattr(request, "param", {})
    options |= {"size": parameter} if isinstance(parameter, int) else parameter
    pool = rank_pools(options.pop("size", 2), options.pop("backend", "gloo"))
    pool.restart(**options)
    return pool
