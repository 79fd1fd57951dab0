"""Finds a backend by its name. Backends are imported only when they are asked for."""

import difflib
import functools
from importlib import metadata

from compmodel.errors import SetupError
from compmodel.model import ComputationModel, SerialModel
from compmodel.topology import Launch

AUTO = "auto"
_ALIASES = {"xla-tpu": "xla"}
_registered: dict[str, type[ComputationModel]] = {"serial": SerialModel}


@functools.cache
def _entry_points() -> dict[str, metadata.EntryPoint]:
    return {point.name.lower(): point for point in metadata.entry_points(group="compmodel.backends")}


def register_backend(name: str, cls: type[ComputationModel]) -> None:
    """Make `cls` the backend called `name`. A package can use the entry-point group `compmodel.backends`."""
    if not (isinstance(cls, type) and issubclass(cls, ComputationModel)):
        raise TypeError(f"a backend is a subclass of cm.ComputationModel, which {cls!r} is not")
    if not isinstance(name, str) or name.strip().lower() in ("", AUTO):
        raise ValueError(f"{name!r} cannot be the name of a backend")
    _registered[name.strip().lower()] = cls


def available_backends() -> tuple[str, ...]:
    """The names of the backends that can start here."""
    return tuple(name for name in _names() if _obstacle(name, None) is None)


def canonical(name: object) -> str:
    """The registered spelling of a backend's name. Raises `ValueError`, with the closest name, if there is none."""
    spelt = str(name).strip().lower()
    spelt = spelt if spelt in _names() else _ALIASES.get(spelt, spelt)
    if not isinstance(name, str) or spelt not in (AUTO, *_names()):
        closest = "".join(
            f" Did you mean {match!r}?" for match in difflib.get_close_matches(spelt, [AUTO, *_names()], 1, 0.5)
        )
        raise ValueError(f"there is no backend {name!r}.{closest} The names are: {', '.join((AUTO, *_names()))}.")
    return spelt


def load(name: str) -> type[ComputationModel]:
    """The class of a backend whose name is canonical."""
    return _registered.get(name) or _entry_points()[name].load()


def choose(name: str, launch: Launch) -> tuple[str, str]:
    """The backend that the canonical `name` means under `launch`, and why."""
    if name != AUTO:
        if obstacle := _obstacle(name, None):
            raise SetupError(f"the {name} backend cannot start: {obstacle}")
        return name, "it was asked for"
    passed_over: list[str] = []
    for candidate in launch.backends:
        if not (obstacle := _obstacle(candidate, launch)):
            return candidate, "; ".join(
                [f"the first choice that can start when the launcher is {launch.launcher}", *passed_over]
            )
        passed_over.append(f"not {candidate}: {obstacle}")
    raise SetupError(f"no backend can join the ranks that {launch.launcher} started. " + " ".join(passed_over))


def _names() -> list[str]:
    return list({**_registered, **dict(sorted(_entry_points().items()))})


def _obstacle(name: str, launch: Launch | None) -> str | None:
    try:
        return load(name).obstacle(launch)
    except KeyError:
        return "compmodel is not installed as a package, so its backends are not registered. Install it with pip."
    except ImportError as error:
        return f"it cannot be imported ({error})"
