"""What an editable install would hide."""

import tomllib

from support import ROOT


def test_a_wheel_would_hold_every_package():
    setup = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    found = {
        ".".join((package, *path.parent.relative_to(ROOT / folder).parts))
        for package, folder in setup["package-dir"].items()
        for path in (ROOT / folder).rglob("*.py")
    }
    assert set(setup["packages"]) == found
