"""The type guard: what a message may name."""

from compmodel.wire.guard.rules import (
    Name,
    Refusal,
    allow,
    allow_pickle,
    check,
    check_member,
    name_of,
    policy,
    rebuilder,
    resolve,
)

__all__ = [
    "Name",
    "Refusal",
    "allow",
    "allow_pickle",
    "check",
    "check_member",
    "name_of",
    "policy",
    "rebuilder",
    "resolve",
]
