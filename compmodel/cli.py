"""The command line."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from compmodel import doctor, script, status
from compmodel.checkpoints import command as listing


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit code."""
    parser = argparse.ArgumentParser(prog="compmodel")
    commands = parser.add_subparsers(dest="command", required=True)

    command = commands.add_parser(
        "doctor", description=doctor.__doc__, help="check this job's set-up, alone or under a launcher"
    )
    command.add_argument("--backend", default="auto", help="the backend's name (default: auto)")
    command.add_argument("--timeout", type=float, default=60.0, help="seconds to wait for a late rank (default: 60)")
    command.set_defaults(run=lambda options: doctor.doctor(options.backend, options.timeout))

    command = commands.add_parser("status", description=status.__doc__, help="show where the ranks of live jobs are")
    command.add_argument("--json", action="store_true", help="print JSON, for scripts")
    command.set_defaults(run=lambda options: status.status(options.json))

    command = commands.add_parser("checkpoints", description=listing.__doc__, help="list and verify checkpoints")
    command.add_argument("folder", type=Path, help="a State's folder, or one checkpoint in it")
    command.add_argument("--json", action="store_true", help="print JSON, for scripts")
    command.set_defaults(run=lambda options: listing.checkpoints(options.folder, options.json))

    command = commands.add_parser("run", description=script.__doc__, help="run a script with compmodel in gloo's place")
    command.add_argument("-m", "--module", action="store_true", help="the program is a module's name")
    command.add_argument("program", help="the script")
    command.add_argument("arguments", nargs=argparse.REMAINDER, help="the script's own")
    command.set_defaults(run=lambda options: script.run(options.program, options.arguments, options.module))

    options = parser.parse_args(arguments)
    return int(options.run(options))
