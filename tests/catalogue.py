"""One value of each kind that must arrive exact. Every rank can build the same ones."""

import argparse
import array
import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import ipaddress
import json
import pathlib
import re
import subprocess
import types
import uuid
import warnings
import zoneinfo

import numpy as np
import torch

Point = collections.namedtuple("Point", "x y")


class Colour(enum.Enum):
    RED = 1


class Permission(enum.Flag):
    READ = 1
    WRITE = 2


@dataclasses.dataclass(frozen=True, slots=True)
class Batch:
    inputs: object
    label: object = None


class Config:
    def __init__(self, **settings):
        vars(self).update(settings)

    def __eq__(self, other):
        return vars(self) == vars(other)

    __hash__ = None


class OutOfRange(Exception):
    """Its arguments are not its `args`, so pickle alone cannot rebuild it."""

    def __init__(self, value, limit):
        super().__init__(f"{value} is past {limit}")
        self.limit = limit


class Slotted(Exception):
    __slots__ = ("code",)

    def __init__(self, code):
        super().__init__("failed")
        self.code = code


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    code: int


class Tagged(torch.Tensor):
    pass


class SlottedTensor(torch.Tensor):
    __slots__ = ("unit",)


class Measured(np.ndarray):
    pass


class Metres(np.float64):
    pass


class Tally(collections.defaultdict):
    pass


class Day(datetime.date):
    pass


def labelled(value, **attributes):
    for name, attribute in attributes.items():
        setattr(value, name, attribute)
    return value


def builtins():
    numbers = [16777217, 0.1, True, 2**40 + 1, -(2**63), 2**63, -(10**400), -0.0, float("nan"), float("inf"), 1 - 2j]
    texts = ["", "café", "naïve 模型", "\ud800 \udfff \ud83d\ude00", "\0", "é" * 70000, b"", b"\xff\0", bytearray(b"a")]
    containers = [[], (), {}, set(), frozenset({1, "a"}), [[1, 2], [3]], {1: "a", "1": (None,), (1, 2): b""}]
    return [
        None,
        ...,
        NotImplemented,
        int,
        int | None,
        type(None),
        *numbers,
        *texts,
        *containers,
        range(1, 9, 2),
        slice(1, None),
    ]


def standard_library():
    paris = zoneinfo.ZoneInfo("Europe/Paris")
    return [
        *(pathlib.Path("a/é\udcff.txt"), pathlib.Path(), pathlib.PureWindowsPath("C:/a"), [pathlib.Path("/b")]),
        *(datetime.date(2020, 2, 29), datetime.time(1, 2, 3, 4), datetime.timedelta(-1, 2, 3)),
        *(datetime.datetime(2021, 10, 31, 2, 30, fold=1, tzinfo=paris), datetime.UTC, paris),
        *(decimal.Decimal("1.10"), fractions.Fraction(1, 3), uuid.UUID(int=7), re.compile("a+", re.IGNORECASE)),
        *(collections.OrderedDict(b=1, a=2), collections.defaultdict(list, a=[1]), collections.Counter("aab")),
        *(collections.deque([1, 2], 5), collections.ChainMap({1: 2}, {3: 4}), collections.UserDict(a=1)),
        *(argparse.Namespace(lr=0.1), types.SimpleNamespace(a=1), types.MappingProxyType({"a": 1})),
        *(array.array("d", [0.1]), ipaddress.ip_address("127.0.0.1")),
    ]


def exceptions():
    return [
        *(ValueError("bad", 3), KeyError("k"), FileNotFoundError(2, "No such file", "a.txt"), StopIteration(4)),
        *(UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"), json.JSONDecodeError("bad", "{", 1)),
        *(subprocess.CalledProcessError(3, ["ls"]), OutOfRange(9, 5), KeyboardInterrupt()),
        *(Slotted(7), Frozen(3), np.exceptions.AxisError(3, 2), ImportError("no", name="a", path="a.py")),
    ]


def own_classes():
    return [
        Point(1, torch.ones(2)),
        Colour.RED,
        Permission.READ | Permission.WRITE,
        Batch([1], "a"),
        Config(a=1),
        Config,
        labelled(Tally(list, a=[1]), unit="m"),
        labelled(collections.Counter("aab"), unit="m"),
        Metres(2.5),
        labelled(Day(2020, 2, 29), unit="m"),
        labelled(np.arange(3, dtype=">i2").view(Measured), unit="m"),
        labelled(torch.ones(2).as_subclass(SlottedTensor), unit="m"),
    ]


def arrays():
    grid = np.arange(600.0).reshape(20, 30)
    return [
        *(np.arange(5).astype(code) for code in ("?", "i1", "u2", ">i4", "u8", "f2", "f4", "c8", "U3", "S2", "m8[s]")),
        *(grid, grid.T, grid[::-2, 1::3], grid[:0], np.array(2.5), np.broadcast_to(np.arange(3), (40, 3))),
        *(np.array(["2020-01-01"], "M8[ns]"), np.array([(1, 2.5)], [("a", "i2"), ("b", "f8")]), np.zeros(2, "V3")),
        *(np.array([1, "a", None], object), np.ma.masked_array([1, 2], [0, 1]), np.dtype("f2"), np.float32),
        np.ma.masked_array(np.array([1, 30000], ">i2"), [1, 0], fill_value=7, hard_mask=True),
        *(np.ma.masked_array(grid.T), np.ma.masked, np.rec.array([(1, 2.5)], [("a", ">i2"), ("b", "f8")])),
        *(
            np.float32(0.1),
            np.float64("nan"),
            np.uint64(2**64 - 1),
            np.bool_(True),
            np.str_("é"),
            np.datetime64(1, "D"),
        ),
    ]


def tensors():
    generator = torch.Generator().manual_seed(0)
    noise = torch.randint(0, 256, (3, 32), dtype=torch.uint8, generator=generator)
    names = "uint8 int8 int16 uint16 int32 uint32 int64 uint64 float16 bfloat16 float32 float64 complex64 complex128"
    dtypes = [getattr(torch, name) for name in (*names.split(), "float8_e4m3fn", "float8_e5m2")]
    grid = torch.arange(600.0).reshape(20, 30)
    waves = torch.complex(grid, -grid)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        sparse = [grid.to_sparse(), grid.to_sparse_csr(), grid.to_sparse_csc(), grid.to_sparse_bsr((2, 3))]
        sparse.append(torch.sparse_coo_tensor([[0, 0]], [1.0, 2.0], (3,), check_invariants=True))
    return [
        *(noise.clone().view(dtype) for dtype in dtypes),
        *(noise > 99, torch.tensor(-0.0), torch.tensor(7), torch.empty(0), torch.empty(2, 0, 3), torch.arange(20000)),
        *(
            grid.T,
            grid[3:5],
            grid[:, ::2],
            grid[2, 3],
            grid[:1].expand(50, 30),
            grid.T[::2],
            waves.conj(),
            waves.conj().imag,
        ),
        *(grid.reshape(2, 3, 10, 10).contiguous(memory_format=torch.channels_last), torch.empty(4, device="meta")),
        *(torch.nn.Parameter(grid), torch.nn.Parameter(grid, requires_grad=False), grid.clone().requires_grad_()),
        *(
            *sparse,
            grid.as_subclass(Tagged),
            torch.bfloat16,
            torch.device("cuda", 1),
            torch.Size([2, 3]),
            torch.sparse_coo,
        ),
    ]


KINDS = (builtins, standard_library, exceptions, own_classes, arrays, tensors)
