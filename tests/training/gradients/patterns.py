"""Ways in which people train. Each runs on every rank, and again as one process that does the work of all ranks.

A pattern returns its models. Those whose loss is a mean over the ranks' losses get it from `run.mean`.
"""

import contextlib
import copy

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from training.helpers import Branches, mlp, noise, seeded

import compmodel as cm

STEPS = range(4)
PATTERNS = {}


class Alone:
    """The reference. It calls nothing of compmodel."""

    device = "cpu"

    def __init__(self, size):
        self.size, self.ranks = size, range(size)

    def model(self, module, sync_bn=False):
        return module.double()

    def optim(self, optimizer):
        return optimizer

    def no_sync(self, model):
        return contextlib.nullcontext()

    def gather(self, part):
        return torch.cat([part(rank) for rank in self.ranks])

    def reduce(self, gradient):
        return gradient

    def mean(self, loss):
        return sum(map(loss, self.ranks)) / len(self.ranks)

    def batch(self, rank, step, rows=3):
        return noise(rows, 4, seed=10 * step + rank).double().to(self.device)

    def sgd(self, *models):
        parameters = [parameter for model in models for parameter in model.parameters()]
        return self.optim(torch.optim.SGD(parameters, lr=0.05, momentum=0.9, weight_decay=0.01))

    def fit(self, loss, *models, before_step=lambda: None, **backward):
        """The usual loop, over `loss(batch, rank, step)`."""
        optimizer = self.sgd(*models)
        for step in STEPS:
            optimizer.zero_grad()
            self.mean(lambda rank, step=step: loss(self.batch(rank, step), rank, step)).backward(**backward)
            before_step()
            optimizer.step()
        return models


class Together(Alone):
    def __init__(self, options):
        self.size, self.ranks, self.device, self.options = cm.get_world_size(), [cm.get_rank()], cm.device(), options

    def model(self, module, sync_bn=False):
        return cm.auto_model(module.double(), sync_bn, **self.options)

    optim, no_sync = staticmethod(cm.auto_optim), staticmethod(cm.no_sync)

    def gather(self, part):
        return cm.all_gather_cat(part(cm.get_rank()))

    def reduce(self, gradient):
        return cm.all_reduce(gradient, "mean")


def pattern(function):
    PATTERNS[function.__name__] = function
    return function


def check(name, options):
    together, alone = PATTERNS[name](Together(options)), PATTERNS[name](Alone(cm.get_world_size()))
    for model, reference in zip(together, alone, strict=True):
        state = {key: tensor.cpu() for key, tensor in cm.unwrap(model).state_dict().items()}
        torch.testing.assert_close(state, dict(reference.state_dict()), rtol=1e-9, atol=1e-10)
        cm.assert_same(state)


class Calling(nn.ModuleList):
    """Layers, with a function of them as the forward pass."""

    def __init__(self, function, layers):
        super().__init__(layers)
        self.function = function
        seeded(self)

    def forward(self, *args):
        return self.function(self, *args)


def linears(count):
    return [nn.Linear(4, 4) for _ in range(count)]


def fit_layers(run, forward, layers):
    model = run.model(Calling(forward, layers))
    return run.fit(lambda *inputs: model(*inputs).tanh().square().mean(), model)


@pattern
def clipping(run):
    model = run.model(mlp())
    clip = lambda: nn.utils.clip_grad_norm_(model.parameters(), 0.1)  # noqa: E731
    return run.fit(lambda x, *_: model(x).square().mean(), model, before_step=clip)


@pattern
def a_head_for_each_rank(run):
    model = run.model(seeded(Branches()))
    return run.fit(lambda x, rank, step: model(x, (rank * step) % 4), model)


@pattern
def layer_drop(run):
    def forward(layers, x, rank, step):
        for number, layer in enumerate(layers):
            x = x if (number + rank + step) % 3 == 0 else layer(x).tanh()
        return x

    return fit_layers(run, forward, linears(5))


@pattern
def layers_in_another_order_on_each_rank(run):
    def forward(layers, x, rank, step):
        for number in range(3):
            x = layers[(number + rank + step) % 3](x).tanh()
        return x

    return fit_layers(run, forward, linears(3))


def accumulate(run, model, set_to_none=True, before=lambda: None):
    optimizer = run.sgd(model)
    for step in STEPS:
        before()
        for part in range(3):
            with run.no_sync(model) if part < 2 else contextlib.nullcontext():
                run.mean(
                    lambda rank, part=part, step=step: model(run.batch(rank, 3 * step + part), (part + rank) % 3)
                ).backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none)
    return [model]


@pattern
def accumulation_into_zeroed_gradients(run):
    return accumulate(run, run.model(seeded(Branches())), set_to_none=False)


@pattern
def accumulation_after_rank_0_ran_a_forward_pass_alone(run):
    model = run.model(seeded(Branches()))
    return accumulate(run, model, before=lambda: 0 in run.ranks and model(run.batch(0, 9), 3))


@pattern
def two_passes_through_one_graph(run):
    model = run.model(mlp())
    optimizer = run.sgd(model)
    for step in STEPS:
        outputs = {rank: model(run.batch(rank, step)) for rank in run.ranks}
        run.mean(lambda rank, outputs=outputs: outputs[rank].mean()).backward(retain_graph=True)
        run.mean(lambda rank, outputs=outputs: outputs[rank].square().mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
    return [model]


@pattern
def a_mean_over_tokens(run):
    model = run.model(mlp())
    optimizer = run.sgd(model)
    for step in STEPS:
        parts = [run.batch(rank, step, rows=1 + 2 * rank + step) for rank in run.ranks]
        tokens = torch.cat(parts)
        weight = cm.loss_weight(len(tokens)) if isinstance(run, Together) else 1
        (model(tokens).square().mean() * weight).backward()
        optimizer.step()
        optimizer.zero_grad()
    return [model]


@pattern
def a_gan_whose_critic_is_frozen_in_turns(run):
    generator, critic = run.model(mlp()), run.model(seeded(nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 1)), 1))
    optimizers = run.sgd(generator), run.sgd(critic)

    def score(rank, step):
        return critic(generator(run.batch(rank, step))).tanh().mean()

    for step in STEPS:
        for optimizer, sign in zip(optimizers, (1, -1), strict=True):
            critic.requires_grad_(sign < 0)
            optimizer.zero_grad()
            (sign * run.mean(lambda rank, step=step: score(rank, step))).backward()
            optimizer.step()
            critic.requires_grad_(True)
            if 0 in run.ranks:
                with run.no_sync(critic):
                    critic(run.batch(0, step)[:, :2]).sum().backward()
            critic.zero_grad()
    return [generator, critic]


@pattern
def a_gradient_penalty(run):
    model = run.model(mlp())

    def loss(x, *_):
        (slope,) = torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)
        return slope.square().mean()

    return run.fit(loss, model)


@pattern
def create_graph(run):
    model = run.model(mlp())
    return run.fit(lambda x, *_: model(x).square().mean(), model, create_graph=True)


@pattern
def backward_to_some_inputs(run):
    model = run.model(mlp())
    return run.fit(lambda x, *_: model(x).square().mean(), model, inputs=list(model.parameters())[1:3])


@pattern
def gradients_that_the_program_reduces(run):
    model = run.model(mlp())
    optimizer = run.sgd(model)
    for step in STEPS:
        loss = run.mean(lambda rank, step=step: model(run.batch(rank, step)).square().mean())
        for parameter, gradient in zip(model.parameters(), torch.autograd.grad(loss, model.parameters()), strict=True):
            parameter.grad = run.reduce(gradient)
        optimizer.step()
    return [model]


@pattern
def a_hook_that_scales_a_gradient(run):
    def halve(parameter):
        parameter.grad.mul_(0.5)

    model = run.model(mlp())
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(halve)
    return run.fit(lambda x, *_: model(x).square().mean(), model)


@pattern
def lbfgs_with_a_line_search(run):
    model = run.model(mlp())
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3, line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad()
        loss = run.mean(lambda rank: (model(run.batch(rank, 0)) - 3 * rank).square().mean())
        loss.backward()
        return loss

    optimizer.step(closure)
    optimizer.step(closure=closure)
    return [model]


@pattern
def gradual_unfreezing(run):
    inner = mlp()
    inner[0].requires_grad_(False)
    model = run.model(inner)

    def loss(x, rank, step):
        inner[0].requires_grad_(step > 0)
        inner[2].weight.requires_grad_(step != 2)
        return model(x).square().mean()

    return run.fit(loss, model)


@pattern
def a_cast_between_steps(run):
    model = run.model(mlp())
    for _ in range(2):
        model.float()(run.batch(0, 0).float()).sum().backward()
    model.double().zero_grad()
    return run.fit(lambda x, *_: model(x).square().mean(), model)


@pattern
def weights_that_differ_during_a_pass_as_under_sam(run):
    model = run.model(mlp())
    optimizer = run.sgd(model)
    for step in STEPS:
        weights = [parameter.detach().clone() for parameter in model.parameters()]
        for rank in run.ranks:
            for parameter in model.parameters():
                parameter.data.add_(0.1 * rank)
            (model(run.batch(rank, step)).square().mean() / len(run.ranks)).backward()
            for parameter, weight in zip(model.parameters(), weights, strict=True):
                parameter.data.copy_(weight)
        optimizer.step()
        optimizer.zero_grad()
    return [model]


@pattern
def updates_with_no_optimizer(run):
    model = run.model(mlp())
    for step in STEPS:
        run.mean(lambda rank, step=step: model(run.batch(rank, step)).square().mean()).backward()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.sub_(0.1 * parameter.grad)
        model.zero_grad()
    return [model]


@pattern
def a_moving_average_as_teacher(run):
    model = run.model(mlp())
    teacher = copy.deepcopy(cm.unwrap(model)).requires_grad_(False)

    def follow():
        for slow, fast in zip(teacher.parameters(), model.parameters(), strict=True):
            slow.lerp_(fast.detach(), 0.5)

    return [*run.fit(lambda x, *_: (model(x) - teacher(2 * x)).square().mean(), model, before_step=follow), teacher]


@pattern
def two_towers_with_a_contrastive_loss(run):
    left, right = run.model(seeded(Branches()).heads[0]), run.model(mlp())
    temperature = seeded(nn.Linear(1, 1)).double().to(run.device)
    optimizer = run.sgd(left, right, temperature)
    for step in STEPS:
        first = run.gather(lambda rank, step=step: left(run.batch(rank, step)))
        second = run.gather(lambda rank, step=step: right(run.batch(rank, step + 1)))
        scores = temperature((first @ second[:, :1].T)[..., None]).squeeze(-1)
        (-scores.log_softmax(1).diagonal().mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
    return [left, right, temperature]


@pattern
def a_gather_inside_the_model_before_a_layer_that_ranks_leave_out(run):
    def forward(layers, step):
        everyone = run.gather(lambda rank: layers[0](run.batch(rank, step))).tanh()
        return run.mean(lambda rank: (layers[1](everyone) if rank else everyone).square().mean())

    model = run.model(Calling(forward, linears(2)))
    optimizer = run.sgd(model)
    for step in STEPS:
        model(step).backward()
        optimizer.step()
        optimizer.zero_grad()
    return [model]


@pattern
def sync_bn(run):
    model = run.model(seeded(nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Tanh(), nn.Linear(3, 1))), True)
    optimizer = run.sgd(model)
    for step in STEPS:
        model(torch.cat([run.batch(rank, step) for rank in run.ranks])).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return [model]


@pattern
def channels_last_and_a_large_layer(run):
    layers = [nn.Conv2d(3, 2, 2).to(memory_format=torch.channels_last), nn.Linear(2, 9000)]
    return fit_layers(run, lambda layers, x, *_: layers[1](layers[0](x.view(1, 3, 2, 2)).view(1, 2)), layers)


@pattern
def large_layers_and_an_empty_one(run):
    def forward(layers, x, rank, step):
        hidden = layers[1](layers[0](x).tanh() / 10)
        return layers[2](hidden.tanh() / 20 if rank != step else layers[0](x) / 20) + layers[3](x).sum()

    layers = [nn.Linear(4, 400), nn.Linear(400, 400), nn.Linear(400, 400), nn.Linear(4, 1, bias=False)]
    layers[3].weight = nn.Parameter(torch.empty(0, 4))
    return fit_layers(run, forward, layers)


def checkpointed(run, use_reentrant):
    def forward(layers, x, *_):
        x = layers[0](x)
        for number in (1, 2, 1):
            x = checkpoint(layers[number], x.tanh(), use_reentrant=use_reentrant)
        return x

    return fit_layers(run, forward, linears(3))


@pattern
def checkpoints_that_share_a_layer(run):
    return checkpointed(run, use_reentrant=False)


@pattern
def checkpoints_that_share_a_layer_and_are_reentrant(run):
    return checkpointed(run, use_reentrant=True)


@pattern
def checkpoints_that_begin_after_the_first_step(run):
    def forward(layers, x, rank, step):
        hidden = layers[0](x)
        return layers[2](checkpoint(layers[1], hidden, use_reentrant=True) if step else layers[1](hidden))

    return fit_layers(run, forward, linears(3))


@pattern
def sparse_embedding_tied_to_the_output(run):
    def forward(layers, x, rank, step):
        rows = layers[1](layers[0](torch.tensor([rank, step], device=x.device)))
        return functional.linear(rows, layers[0].weight)

    return fit_layers(run, forward, [nn.Embedding(5, 4, sparse=True), nn.Linear(4, 4)])


@pattern
def sparse_on_some_ranks_and_dense_on_others(run):
    def forward(layers, x, rank, step):
        rows = torch.tensor([rank, step], device=x.device)
        return layers[1](functional.embedding(rows, layers[0].weight, sparse=bool(rank and step)))

    return fit_layers(run, forward, [nn.Embedding(5, 4), nn.Linear(4, 4)])
