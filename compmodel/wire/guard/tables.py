"""The type guard's closed tables, by the module and name that a pickle uses."""


def _names(**modules: str) -> frozenset[tuple[str, str]]:
    return frozenset((module, name) for module, names in modules.items() for name in names.split())


STANDARD_CLASSES = _names(
    argparse="Namespace",
    array="array",
    builtins="bool bytearray bytes complex dict float frozenset int list object range set slice str tuple type "
    "Ellipsis NotImplemented NotImplementedType ellipsis",
    collections="ChainMap Counter OrderedDict UserDict UserList UserString defaultdict deque",
    dataclasses="_MISSING_TYPE",
    datetime="date datetime time timedelta timezone tzinfo",
    decimal="Context Decimal DecimalTuple",
    fractions="Fraction",
    functools="partial",
    http="HTTPMethod HTTPStatus",
    ipaddress="IPv4Address IPv4Interface IPv4Network IPv6Address IPv6Interface IPv6Network",
    os="stat_result terminal_size",
    pathlib="Path PosixPath PurePath PurePosixPath PureWindowsPath WindowsPath",
    random="Random",
    re="Pattern RegexFlag",
    signal="Signals",
    statistics="NormalDist",
    time="struct_time",
    types="GenericAlias SimpleNamespace",
    typing="Any Dict List Optional Tuple Union",
    uuid="SafeUUID UUID",
    zoneinfo="ZoneInfo",
    **{
        "pathlib._local": "Path PosixPath PurePath PurePosixPath PureWindowsPath WindowsPath",
        "urllib.parse": "ParseResult SplitResult",
    },
)

_NUMPY_REBUILDERS = {
    f"numpy.{core}.{module}": names
    for core in ("core", "_core")
    for module, names in {"multiarray": "_reconstruct scalar", "numeric": "_frombuffer"}.items()
}

# Functions that only put a value together from its parts.
REBUILDERS = _names(
    _operator="getitem",
    array="_array_reconstructor",
    copyreg="__newobj__ __newobj_ex__ _reconstructor",
    pytz="FixedOffset _UTC _p",
    re="_compile",
    **_NUMPY_REBUILDERS,
    **{
        "dateutil.tz._tzfile": "_unpickle",
        "numpy._core._internal": "_convert_to_stringdtype_kwargs",
        "numpy.ma.core": "_mareconstruct",
        "numpy.random._pickle": "__bit_generator_ctor __generator_ctor __randomstate_ctor",
        "numpy.random.bit_generator": "__pyx_unpickle_SeedSequence",
        "pandas._libs.arrays": "__pyx_unpickle_NDArrayBacked",
        "pandas._libs.internals": "_unpickle_block",
        "pandas._libs.interval": "__pyx_unpickle_IntervalMixin",
        "pandas._libs.sparse": "__pyx_unpickle_SparseIndex",
        "pandas._libs.tslibs.nattype": "__nat_unpickle _nat_unpickle",
        "pandas._libs.tslibs.period": "_unpickle_period",
        "pandas._libs.tslibs.timedeltas": "_timedelta_unpickle",
        "pandas._libs.tslibs.timestamps": "_unpickle_timestamp",
        "pandas.core.indexes.base": "_new_Index",
        "pandas.core.indexes.datetimes": "_new_DatetimeIndex",
        "pandas.core.indexes.interval": "_new_IntervalIndex",
        "pandas.core.indexes.period": "_new_PeriodIndex",
        "pandas.core.indexes.timedeltas": "_new_TimedeltaIndex",
        "pyarrow.lib": "_restore_array chunked_array py_buffer type_for_alias",
        "torch._tensor": "_rebuild_from_type_v2",
        "torch._utils": "_rebuild_nested_tensor _rebuild_njt _rebuild_qtensor _rebuild_tensor_v2 _rebuild_tensor_v3 "
        "_rebuild_wrapper_subclass",
        "torch.nested._internal.nested_tensor": "_rebuild_njt",
        "torch.serialization": "_get_layout",
    },
)

# Models hold these as attributes.
ACTIVATIONS = _names(
    torch="relu sigmoid softmax tanh",
    **{
        "torch.nn.functional": "celu elu gelu glu hardsigmoid hardswish hardtanh leaky_relu log_softmax logsigmoid "
        "mish relu relu6 selu sigmoid silu softmax softplus softsign tanh"
    },
)

# On another rank, an instance of one of these or of a subclass would describe the sender.
RANK_BOUND = _names(
    **{
        "accelerate.accelerator": "Accelerator",
        "accelerate.state": "AcceleratorState PartialState",
        "compmodel.collectives.group": "Group",
        "compmodel.model.base": "ComputationModel",
        "mpi4py.MPI": "Comm",
        "torch._C._distributed_c10d": "Backend ProcessGroup Store",
        "torch.distributed.device_mesh": "DeviceMesh",
        "torch.distributed.distributed_c10d": "ProcessGroup",
        "torch.distributed.tensor": "DTensor",
        "torch.nn.parallel.distributed": "DistributedDataParallel",
        "torch.utils.data.distributed": "DistributedSampler",
    }
)

LISTED = STANDARD_CLASSES | REBUILDERS | ACTIVATIONS
LISTED_MODULES = frozenset(module for module, _ in LISTED)
