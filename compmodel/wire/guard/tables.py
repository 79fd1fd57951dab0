"""The type guard's tables, by the module and name that a pickle uses."""

import collections.abc
import re


def _names(**modules: str) -> frozenset[tuple[str, str]]:
    return frozenset((module, name) for module, names in modules.items() for name in names.split())


_PATHS = "Path PosixPath PurePath PurePosixPath PureWindowsPath WindowsPath"

# All that a message may name in the standard library, besides exceptions: value types, the functions that rebuild
# them, and a few functions on numbers.
STANDARD = _names(
    _functools="reduce Placeholder",
    _operator="add getitem mul or_ sub truediv",
    _typing="NoDefault",
    argparse="Namespace",
    array="array _array_reconstructor",
    builtins="bool bytearray bytes complex dict float frozendict frozenset int list object range set slice str "
    "tuple type Ellipsis NotImplemented NotImplementedType ellipsis abs len max min sum",
    collections="ChainMap Counter OrderedDict UserDict UserList UserString defaultdict deque",
    copyreg="__newobj__ __newobj_ex__ _reconstructor",
    dataclasses="InitVar KW_ONLY MISSING",
    datetime="date datetime time timedelta timezone tzinfo",
    decimal="Context Decimal DecimalTuple",
    fractions="Fraction",
    functools="partial Placeholder _PlaceholderType",
    http="HTTPMethod HTTPStatus",
    ipaddress="IPv4Address IPv4Interface IPv4Network IPv6Address IPv6Interface IPv6Network",
    logging="LogRecord Logger LoggerAdapter RootLogger getLogger",
    os="stat_result terminal_size",
    pathlib=_PATHS,
    random="Random",
    re="Pattern RegexFlag _compile",
    signal="Signals",
    statistics="NormalDist",
    time="struct_time",
    types="GenericAlias SimpleNamespace UnionType",
    typing="Any Generic NoDefault Protocol Union",
    uuid="SafeUUID UUID",
    zoneinfo="ZoneInfo",
    **{
        "collections.abc": " ".join([*collections.abc.__all__, "_CallableGenericAlias"]),  # type: ignore[attr-defined, unused-ignore]
        "pathlib._local": _PATHS,
        "string.templatelib": "Interpolation Template _template_unpickle",
        "urllib.parse": "ParseResult SplitResult",
    },
)
STANDARD_MODULES = frozenset(module for module, _ in STANDARD)

# What runs code, starts or ends processes, or removes files.
RUNS_CODE = re.compile(
    r"(subprocess|_posixsubprocess|asyncio\.subprocess|pty|webbrowser|runpy|code|pdb|timeit)\..*"
    r"|multiprocessing\..*(Process|Pool|Popen|spawn.*)|concurrent\.futures\..*(Process|Interpreter)PoolExecutor"
    r"|(concurrent\.interpreters|_interpreters)(\..*)?|sys\.remote_exec|builtins\.breakpoint"
    r"|(cProfile|profile|profiling|trace|bdb|doctest)\.(.*\.)?run\w*|(annotationlib|typing)\.(ForwardRef\.)?_?evaluate\w*"
    r"|pathlib\.(.*\.)?(move|move_into|unlink|rmdir)"
    r"|.*\.(eval|exec)|(_?pickle|marshal)\._?(loads?|Unpickler)|ctypes\.(CDLL|PyDLL|LibraryLoader)"
    r"|(posix|os)\.(system|popen|exec.*|.*spawn.*|fork.*|kill.*|remove.*|unlink|rmdir)|shutil\.(rmtree|move)"
)
# What turns a string into an object or a file, and so leads to things that the guard would refuse by name.
LOOKS_UP = re.compile(
    r"(importlib|pkgutil|pydoc|socket|urllib\.request|unread)\..*|(_?io|posix)\.open|sys\.(_getframe|modules)"
    r"|builtins\.(__import__|getattr|globals|compile|code|function)|operator\.(attrgetter|methodcaller)"
    r"|builtins\.__lazy_import__|typing\.get_type_hints|pathlib\.(.*\.)?(open|copy_into|(read|write)_(text|bytes))"
)
# Words that say as much in a function's own name. They are all that can be known of compiled code.
SUSPECT_WORDS = re.compile(
    r"(?<![a-z])(eval|exec|system|compile|import|load|open|read|write|save|dump|main|setup)|file"
)

_BUILD_IT = "Build it on each rank."
_GATHER_IT = "Send its full_tensor(), which every rank must call."
# On another rank, an instance of one of these or of a subclass would describe the sender. Each has its remedy.
RANK_BOUND = {
    ("accelerate.accelerator", "Accelerator"): _BUILD_IT,
    ("accelerate.state", "AcceleratorState"): _BUILD_IT,
    ("accelerate.state", "PartialState"): _BUILD_IT,
    ("compmodel.collectives.group", "Group"): "Send its ranks, and call cm.new_group on each rank.",
    ("compmodel.model.base", "ComputationModel"): _BUILD_IT,
    ("mpi4py.MPI", "Comm"): _BUILD_IT,
    ("torch._C._distributed_c10d", "Backend"): _BUILD_IT,
    ("torch._C._distributed_c10d", "ProcessGroup"): _BUILD_IT,
    ("torch._C._distributed_c10d", "Store"): _BUILD_IT,
    ("torch.distributed._shard.sharded_tensor.api", "ShardedTensorBase"): "Gather it first.",
    ("torch.distributed.device_mesh", "DeviceMesh"): _BUILD_IT,
    ("torch.distributed.distributed_c10d", "ProcessGroup"): _BUILD_IT,
    ("torch.distributed.fsdp", "FSDPModule"): "Send the full_tensor() of each entry of its state_dict().",
    ("torch.distributed.fsdp.fully_sharded_data_parallel", "FullyShardedDataParallel"): "Send its full state_dict().",
    ("torch.distributed.optim.zero_redundancy_optimizer", "ZeroRedundancyOptimizer"): _BUILD_IT,
    ("torch.distributed.tensor", "DTensor"): _GATHER_IT,
    ("torch.nn.parallel.distributed", "DistributedDataParallel"): "Send cm.unwrap(model).",
    ("torch.utils.data.distributed", "DistributedSampler"): _BUILD_IT,
}
