"""Generated nested values, through both transports and every way of moving them."""

import collections

import numpy as np
import torch
from catalogue import Batch, Point
from exact import assert_exact
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import compmodel as cm

DTYPES = [torch.uint8, torch.int16, torch.int64, torch.uint32, torch.bfloat16, torch.float32, torch.complex128]
VIEWS = [
    lambda t: t,
    lambda t: t.permute(*reversed(range(t.ndim))),
    lambda t: t[..., ::2],
    lambda t: t.expand(2, *t.shape),
]


def make_tensor(dtype, shape, seed, view):
    count = int(np.prod(shape)) * dtype.itemsize
    noise = torch.randint(0, 256, (count,), dtype=torch.uint8, generator=torch.Generator().manual_seed(seed))
    return VIEWS[view](noise.view(dtype).reshape(shape) if count else torch.empty(shape, dtype=dtype))


class TensorRecipe(tuple):
    """Each rank builds the tensor itself, so that what it is compared with has not travelled."""


def realise(node):
    if isinstance(node, TensorRecipe):
        return make_tensor(*node)
    if isinstance(node, dict):
        return type(node)((key, realise(child)) for key, child in node.items())
    if isinstance(node, Batch):
        return Batch(realise(node.inputs), realise(node.label))
    if isinstance(node, list | tuple):
        return getattr(type(node), "_make", type(node))(map(realise, node))
    return node


shapes = st.lists(st.integers(0, 9), min_size=1, max_size=3)
tensors = st.tuples(st.sampled_from(DTYPES), shapes, st.integers(0, 99), st.integers(0, 3)).map(TensorRecipe)
texts = st.text(st.characters(), max_size=300)
keys = texts | st.integers() | st.binary(max_size=4)
leaves = st.one_of(
    *(st.none(), st.booleans(), st.integers(), st.floats(), st.complex_numbers(), texts, st.binary(), tensors),
    *(st.fractions(), st.datetimes(), st.uuids(), st.frozensets(keys, max_size=3)),
    hnp.arrays(hnp.scalar_dtypes(), hnp.array_shapes(min_dims=0, min_side=0)),
)
values = st.recursive(
    leaves,
    lambda children: st.one_of(
        st.lists(children, max_size=4),
        st.lists(children, max_size=4).map(tuple),
        st.dictionaries(keys, children, max_size=4),
        st.dictionaries(keys, children, max_size=3).map(collections.OrderedDict),
        st.builds(Point, children, children),
        st.builds(Batch, children, children),
    ),
    max_leaves=12,
)


def move_every_way(recipes, root):
    rank, size = cm.get_rank(), cm.get_world_size()
    expected, root = realise(recipes[:size]), root % size
    mine = realise(recipes[rank])
    assert_exact(cm.broadcast(mine, root), expected[root])
    assert_exact(cm.all_gather(mine), expected)
    assert_exact(cm.gather(mine, root), expected if rank == root else None)
    assert_exact(cm.scatter(realise(recipes[:size]), root), expected[rank])
    assert_exact(cm.all_to_all([mine] * size, async_op=True).result(), expected)
    assert_exact(mine, expected[rank])
    cm.assert_same(expected)


def test_generated_values_arrive_exact(job):
    # No shrinking: each failure costs a restart of the ranks.
    @settings(max_examples=40, phases=[Phase.generate], report_multiple_bugs=False)
    @given(st.lists(values, min_size=3, max_size=3), st.integers(0, 5))
    def check(recipes, root):
        job.run(move_every_way, recipes, root)

    check()
