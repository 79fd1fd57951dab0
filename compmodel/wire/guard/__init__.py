"""The type guard: what a message may name."""

from compmodel.wire.guard.inspection import Name, Sentinel, name_of
from compmodel.wire.guard.rules import (
    Refusal,
    allow,
    allow_pickle,
    check,
    check_member,
    check_not_rank_bound,
    is_importable,
    policy,
    rebuilder,
    remedy_of_allowing,
    resolve,
    resolve_known,
)

__all__ = [
    "Name",
    "Refusal",
    "Sentinel",
    "allow",
    "allow_pickle",
    "check",
    "check_member",
    "check_not_rank_bound",
    "is_importable",
    "name_of",
    "policy",
    "rebuilder",
    "remedy_of_allowing",
    "resolve",
    "resolve_known",
]
