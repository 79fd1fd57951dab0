"""After an upgrade of torch, the name of a failing test here is the private name that has gone or changed."""

import ast
import datetime
import inspect
import operator
import re

import pytest
import torch
import torch._dynamo
import torch.distributed.fsdp._common_utils
from support import ROOT
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel

from compmodel import torch_private

SOURCE = ast.parse(inspect.getsource(torch_private))


def dotted_names(tree):
    """Each `torch.a.b` in the source that has a private part."""
    names = {ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    return sorted(name for name in names if re.fullmatch(r"(torch|dist)(\.\w+)*\._[a-zA-Z]\w*(\.\w+)*", name))


@pytest.mark.parametrize("name", dotted_names(SOURCE))
def test_a_name_in_torch(name):
    root, path = name.split(".", 1)
    operator.attrgetter(path)(vars(torch_private)[root])


class Twice(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor):
        return 2 * tensor


# Attributes of instances, each with a way to see that torch still sets or reads it.
ATTRIBUTES = {
    "_indices": lambda: len(torch_private.coo_parts(torch.eye(2).to_sparse())[1]) == 2,
    "_ragged_idx": lambda: (
        torch_private.jagged_dim(torch.nested.nested_tensor([torch.ones(1)], layout=torch.jagged)) == 1
    ),
    "_untyped_storage": lambda: (
        torch_private.untyped_storage(torch_private.typed_storage(torch.UntypedStorage(4), torch.int32)).nbytes() == 4
    ),
    "_devices": lambda: torch_private.gloo_options("lo", datetime.timedelta(1))._devices,
    "_base": lambda: torch_private.view_base((whole := torch.zeros(2))[1:]) is whole,
    "_version": lambda: torch_private.version(torch.zeros(1).add_(1)) == 1,
    "_forward_cls": lambda: torch_private.function_of(Twice.apply(torch.ones(1, requires_grad=True)).grad_fn) is Twice,
    "_backward_hooks": lambda: hasattr(torch.Tensor, "_backward_hooks"),
    "_post_accumulate_grad_hooks": lambda: hasattr(torch.Tensor, "_post_accumulate_grad_hooks"),
    "_orig_mod": lambda: torch_private.compiled_module(torch.compile(inner := nn.ReLU(), backend="eager")) is inner,
    "_fsdp_flattened": lambda: torch.distributed.fsdp._common_utils.FSDP_FLATTENED == "_fsdp_flattened",
    "_ddp_params_and_buffers_to_ignore": lambda: "._ddp_params_and_buffers_to_ignore" in ddp_source("__init__"),
    "_inside_ddp_forward": lambda: "._inside_ddp_forward()" in ddp_source("_run_ddp_forward"),
    "_join_config": lambda: "._join_config" in inspect.getsource(Join.notify_join_context),
}


def ddp_source(method):
    return inspect.getsource(getattr(DistributedDataParallel, method))


@pytest.mark.parametrize("name", ATTRIBUTES)
def test_an_attribute(name):
    assert ATTRIBUTES[name]()


def test_no_other_file_uses_a_private_name():
    files = {*ROOT.glob("compmodel/**/*.py"), *ROOT.glob("backends/**/*.py")} - {ROOT / "compmodel/torch_private.py"}
    assert len(files) > 100
    assert [name for path in files for name in dotted_names(ast.parse(path.read_text()))] == []
