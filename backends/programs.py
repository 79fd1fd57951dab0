"""Finds a backend's launcher."""

import os
import shutil
import sys
from pathlib import Path

from compmodel.errors import SetupError


def find_program(name: str, remedy: str) -> str:
    """The path of a program. One installed beside this Python comes first, even if its environment is not active."""
    path = shutil.which(name, path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ.get('PATH', '')}")
    if path is None:
        raise SetupError(f"{name} is not on the PATH. {remedy}")
    return path
