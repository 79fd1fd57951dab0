"""`compmodel run`: run an unchanged script, with compmodel in the place of gloo. Other backends stay as they are."""

import os
import runpy
import sys
from collections.abc import Sequence

from compmodel.c10d.registration import replace_gloo
from compmodel.errors import SetupError


def run(program: str, arguments: Sequence[str], is_module: bool) -> int:
    """As `python PROGRAM ARGUMENTS`, or with `is_module` as `python -m`."""
    if not (is_module or os.path.exists(program)):
        sys.stderr.write(f"compmodel run: there is no file {program!r}\n")
        return 2
    sys.argv = [program, *arguments]
    sys.path[0] = os.getcwd() if is_module else os.path.dirname(os.path.realpath(program))
    try:
        replace_gloo()
    except SetupError as error:
        sys.stderr.write(f"compmodel run: {error}\n")
        return 2
    if is_module:
        runpy.run_module(program, run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(program, run_name="__main__")
    return 0
