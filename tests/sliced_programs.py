"""Programs that go wrong under FSDP2 as torch ships it: each changes one thing in `Blocks`."""

import copy
import gc
import itertools

import schedulefree
import torch
from torch import nn
from torch.distributions import Categorical
from torch.nn import functional as F
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint, checkpoint_sequential
from toys import rank

from reprotrain import Lanes, Trainer, WholeBatch

WORDS, WIDTH = 101, 38  # no multiple of 2, 3 or 4, and none of a vector's length


class Block(nn.Module):
    """It reads `memory` twice, as a decoder does."""

    def __init__(self):
        super().__init__()
        self.norm, self.dropout = nn.LayerNorm(WIDTH), nn.Dropout(0.1)
        self.key, self.value = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.gain = nn.Parameter(torch.ones(1, WIDTH))  # one row, so some slices are empty

    def forward(self, x, memory=None):
        memory = x if memory is None else memory
        mixed = (self.norm(x) @ self.key(memory).mT).softmax(-1) @ self.value(memory)
        return x + self.dropout(mixed) * self.gain


class Network(nn.Module):
    def __init__(self, block=Block, words=WORDS):
        super().__init__()
        self.table, self.head = nn.Embedding(words, WIDTH), nn.Linear(WIDTH, words)
        self.blocks = nn.Sequential(*(block() for _ in range(3)))
        self.head.weight, self.scale = self.table.weight, nn.Parameter(torch.tensor(0.1))


class Blocks(Trainer):
    """Two epochs of three steps. The last batch leaves some shards empty."""

    block = Block

    def __init__(self, run_dir="run", **settings):
        usual = {"epochs": 2, "batch_size": 10, "shards": 5, "lr": 0.01, "clip_norm": 0.5}
        super().__init__(run_dir=run_dir, **usual | {"device": "cpu"} | settings)

    def build_model(self):
        return Network(self.block)

    def train_data(self):
        return torch.randint(WORDS, (23, 7))

    def eval_data(self, split):
        return torch.randint(WORDS, (25, 7))

    def hidden(self, model, x):
        return model.blocks(x)

    def logits(self, model, batch):
        return model.head(self.hidden(model, model.table(batch[:, :-1]))) * model.scale

    def loss(self, model, batch):
        return F.cross_entropy(self.logits(model, batch).flatten(0, 1), batch[:, 1:].flatten())


def hidden(function):
    return type("Program", (Blocks,), {"hidden": lambda self, model, x: function(model, x)})


def with_block(block):
    return type("Program", (Blocks,), {"block": staticmethod(block)})


def optimized(make):
    return type("Program", (Blocks,), {"build_optimizer": lambda self, model: make(model)})


def shared_input(model, x):
    memory = x.tanh()
    for block in model.blocks:
        x = block(x, memory)
    return x


def dropped_layers(model, x):
    for block in model.blocks:
        x = block(x) if torch.rand(()) < 0.5 else x
    return x


def generating(model, x):
    with torch.no_grad():
        for _ in range(int(torch.randint(3, ()))):
            drafted = model.blocks(x)
            x.add_(drafted.mean())
    return model.blocks(x)


def with_a_derivative(model, x):
    point = x.detach().requires_grad_()
    with torch.enable_grad():
        [slope] = torch.autograd.grad(model.blocks(point).sum(), point, create_graph=True)
    return model.blocks(x) + slope.square()


def weights_read_outside(model, x):
    penalty = sum(parameter.square().sum() for parameter in model.parameters())
    return F.linear(model.blocks(x), model.blocks[0].key.weight) + 1e-4 * penalty


def recomputed(model, x, use_reentrant):
    for block in model.blocks:
        x = checkpoint(block, x, use_reentrant=use_reentrant)
    return x


def from_parameters(model, x):
    """A weight is one object, by whichever way it is reached."""
    others = [p for p in model.blocks[0].parameters() if p is not model.blocks[0].key.weight]
    model.blocks[1].requires_grad_(False)
    x = model.blocks[1](Product.apply(x, others[0]))
    model.blocks[1].requires_grad_(True)
    return model.blocks(x) + sum(p.square().mean() for p in others)


@torch.jit.script
def penalty_of(weight):
    return weight.square().mean()


def past_python(model, x):
    """None of these asks a tensor's class what to do."""
    weights = [next(block.parameters()) for block in model.blocks]
    x = model.blocks(x) + penalty_of(weights[0]) + torch.as_tensor(weights[1], dtype=torch.half)
    return x + torch.autograd.Variable(weights[2]) + next(model.head.parameters()).tolist()[0][0]


def binarized(model, x):
    """Autograd has saved the input itself, and sees the new values."""
    x = x.clone()
    result = model.blocks(x * model.blocks[0].gain)
    x.data = x.data.sign()
    return result


def rounded(model, x):
    weight = model.blocks[0].key.weight.double()
    weight.data.mul_(8).round_().div_(8)
    return model.blocks(F.linear(x.double(), weight).float())


def hooked(model, x):
    if x.requires_grad:
        x.register_hook(lambda g: g * torch.dist(model.blocks[1].gain, model.blocks[2].gain).exp())
    return model.blocks(x)


def seen_by_numpy(model, x):
    return model.blocks(x) + float(model.blocks[1].key.weight.detach().cpu().numpy().max())


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.x, ctx.weight = x, weight  # and not by `save_for_backward`
        return x * weight

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.weight, (gradient * ctx.x).sum((0, 1))[None]


class Recomputing(Block):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


class OwnFunction(Block):
    def forward(self, x):
        return Product.apply(super().forward(x), self.gain)


class Writing(Block):
    def forward(self, x):
        self.key.weight.data[0, 0] += 0.01
        return super().forward(x)


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(9, WIDTH))

    def forward(self, length):
        return self.table[:length]


class ReturnsAView(Blocks):
    block = Positions

    def hidden(self, model, x):
        return sum([block(x.shape[1]) for block in model.blocks]) * x


class InPlaceOnAView(Blocks):
    def block(self):
        return nn.Linear(WIDTH, WIDTH)

    def hidden(self, model, x):
        for block in model.blocks:
            x = block(x).relu_()
        return x


class Encoder(Blocks):
    """In eval mode torch takes a quick path, which gives zeros for padding."""

    def build_model(self):
        model, layer = Network(), nn.TransformerEncoderLayer(WIDTH, 2, 77, batch_first=True)
        model.blocks = nn.TransformerEncoder(layer, 2)
        return model

    def hidden(self, model, x):
        padding = torch.arange(x.shape[1]) >= x.shape[1] - torch.arange(len(x))[:, None] % 3
        return model.blocks(x, src_key_padding_mask=padding.to(x.device))

    def on_epoch_end(self, model, metrics):
        with torch.no_grad():
            self.log(
                "sample", self.loss(model.eval(), torch.randint(WORDS, (3, 7)).to(self.device))
            )


class PartlyWhole(Blocks):
    """An RNN and a sparse table. A weight that the trainer holds too is sliced."""

    def build_model(self):
        model = Network()
        model.register_buffer("grown", torch.zeros(20_000).resize_(30_000).fill_(1))
        model.rnn = nn.LSTM(WIDTH, WIDTH, batch_first=True)
        model.table = nn.Embedding(WORDS, WIDTH, sparse=True)
        self.watched = [model.blocks[0].key.weight]
        return model

    def hidden(self, model, x):
        return model.blocks(model.rnn(x)[0]) + self.watched[0].mean()


class KnownElsewhere(Blocks):
    """By an id, by their memory, and by strides that choose a convolution's kernel."""

    def build_model(self):
        model = Network()
        self.ignore("quick")  # which has other numbers in each process
        self.quick = {id(p) for p in model.blocks[0].parameters()}
        model.blocks[1].key.weight.data = model.blocks[1].value.weight.data
        self.view = model.blocks[2].key.weight.detach()
        model.filters = nn.Conv2d(1, 16, 3, padding=1).to(memory_format=torch.channels_last)
        return model

    def build_optimizer(self, model):
        rates = [
            {"params": p, "lr": 0.1 ** (2 - (id(p) in self.quick))} for p in model.parameters()
        ]
        return torch.optim.SGD(rates)

    def hidden(self, model, x):
        return model.blocks(model.filters(x[:, None]).mean(1))

    def on_step_end(self, model, metrics):
        self.log("seen", self.view.mean())


class Contrastive(Blocks):
    def loss(self, model, batch):
        gain = model.blocks[0].gain

        def whole(a):
            scores = (a * gain) @ model.blocks[1].key(a).T
            return F.cross_entropy(scores * model.scale, torch.arange(len(a), device=a.device))

        return WholeBatch(whole, model.blocks(model.table(batch)).mean(1))


class TwoOptimizers(Blocks):
    def build_optimizer(self, model):
        first = torch.optim.Adam([*model.blocks[0].parameters(), model.scale, model.head.bias])
        second = torch.optim.RAdam([*model.blocks[1:].parameters(), model.table.weight])
        return {"first": first, "second": second}

    def loss(self, model, batch, phase):
        return super().loss(model, batch) * len(phase)


class Meddling(Blocks):
    """Its hooks read and write the weights in the ways that people do."""

    def update(self, model, optimizer):
        self.log("norm", nn.utils.clip_grad_norm_(model.parameters(), 0.3))
        before = model.head.bias.data
        model.head.bias.data = before + torch.randn_like(before) / 100
        optimizer.step()
        model.head.bias.data = model.head.bias.data.lerp(before, 0.5)

    def on_step_end(self, model, metrics):
        with torch.no_grad():
            model.table.weight[self.step].zero_()
            model.blocks[0].key.weight.view(-1)[::7] *= 0.9
            model.blocks[1].key.weight.data.clamp_(-0.1, 0.1)
            nn.init.trunc_normal_(model.blocks[2].gain, 1.0, 0.01)
            model.head.bias.add_(model.head.bias.new_tensor(0.01) * model.head.bias.new([0.5]))
        alias = model.head.bias.data
        model.head.bias.data += 0.01
        alias.mul_(0.9)
        self.before = {name: each.clone() for name, each in model.state_dict().items()}
        self.log("largest", max(p.detach().cpu().numpy().max() for p in model.parameters()))

    def on_epoch_start(self, model):
        self.teacher = copy.deepcopy(model.to(self.device).blocks).requires_grad_(False)
        model.blocks[0].requires_grad_(self.epoch > 1)

    def hidden(self, model, x):
        return model.blocks(x) + self.teacher(x) + (self.before["head.bias"][0] if self.step else 0)


class Adversarial(Blocks):
    """It calls `backward` itself, and has hooks on gradients that are set after the build."""

    def build_optimizer(self, model):
        self.decayed = {model.blocks[0].key.weight}
        model.blocks[1].key.weight.register_hook(lambda gradient: gradient.clamp(-1e-4, 1e-4))
        model.head.bias.register_post_accumulate_grad_hook(halve)
        return super().build_optimizer(model)

    def hidden(self, model, x):
        with torch.enable_grad():
            point = x.detach().requires_grad_()
            model.zero_grad()
            model.blocks(point).square().mean().backward()
        self.log("steepness", sum(p.grad.norm() for p in model.blocks.parameters()))
        model.zero_grad()
        penalty = sum(p.square().mean() for p in model.parameters() if p in self.decayed)
        return model.blocks(x + 0.01 * point.grad.sign()) + penalty


class Attacked(Blocks):
    """It differentiates in evaluation, and looks at gradients that it has not cleared."""

    def eval_step(self, model, batch):
        self.log("left", sum(p.grad is not None for p in model.parameters()))
        with torch.enable_grad():
            (loss := self.loss(model, batch)).backward()
        return loss.detach() + model.blocks[0].gain.grad.norm()


class Aliasing(Blocks):
    """Setting `.data` makes two tensors one. Its garbage is collected on one process alone."""

    def update(self, model, optimizer):
        first, second = (block.key.weight for block in model.blocks[:2])
        second.data, start = first.data, torch.ones_like(model.head.bias)
        model.head.bias.data = start
        optimizer.step()
        self.log("moved", start.sum())

    @torch.inference_mode()
    def on_step_end(self, model, metrics):
        weight = model.blocks[2].key.weight.data

        def power(vector, times):
            return power(weight @ vector, times - 1) if times else vector

        self.log("power", power(weight[0], 2).norm())

    def hidden(self, model, x):
        if rank() == 0 and model.training:
            gc.collect(1)
        return model.blocks(x) + model.blocks[1].key.weight.sum()


class Rewinding(Blocks):
    """Training writes into the array, and each step sets all weights from one vector."""

    def on_epoch_start(self, model):
        if self.epoch == 1:
            self.start = model.head.bias.detach().cpu().numpy().copy()
        model.head.bias.data = torch.from_numpy(self.start).to(self.device)

    @torch.inference_mode()
    def on_epoch_end(self, model, metrics):
        kept, model.table.weight.data = model.table.weight.data, model.table.weight.data * 2
        model.table.weight.data = kept

    def on_step_end(self, model, metrics):
        vector = nn.utils.parameters_to_vector(model.blocks.parameters())
        nn.utils.vector_to_parameters(vector * 0.99, model.blocks.parameters())


class Decaying(Blocks):
    """One tensor is both operands of a write. `-=` sets `.data` to what it was."""

    def update(self, model, optimizer):
        for parameter in model.parameters():
            parameter.data.add_(parameter.data, alpha=-0.01)
        optimizer.step()
        for parameter in model.parameters():
            parameter.data -= 0.01 * parameter.grad * float(parameter.data.cpu().numpy().max())


class RollingBack(Blocks):
    """Its backup lives through a checkpoint, and then becomes the weights."""

    def on_epoch_start(self, model):
        self.backup = [p.data.clone() for p in model.parameters()]

    def on_epoch_end(self, model, metrics):
        for parameter in model.parameters():
            parameter.data = self.backup.pop(0)


class Swapping(Blocks):
    """It prunes by NumPy, tries other weights, and keeps a view in garbage of process 0's."""

    def on_step_end(self, model, metrics):
        for weight in (block.key.weight for block in model.blocks):
            values, kept = weight.data.cpu().numpy(), weight.data
            weight.data = torch.from_numpy(values * 2).to(self.device)
            self.log("tried", weight.norm())
            weight.data = kept
            weight.data = torch.from_numpy(values * (abs(values) > 0.02)).to(self.device)
        cycle = [model.head.bias.data[1:]]
        cycle.append(cycle)
        del cycle
        if rank() == 0:
            gc.collect()
        self.log("after", model.table.weight.sum() + model.head.bias.sum())


def with_a_tangent(model, x):
    result, slope = torch.func.jvp(model.blocks, (x,), (torch.ones_like(x),))
    return result + slope


def halve(parameter):
    parameter.grad.mul_(0.5)


class OneLayer(Blocks):
    """Its start follows from singular values, which torch finds in two ways."""

    def build_model(self):
        model = nn.Linear(7, 3000)
        model.weight.data /= torch.linalg.matrix_norm(model.weight.data, 2)
        return model

    def loss(self, model, batch):
        return model(batch / WORDS).square().mean()

    @torch.no_grad()
    def on_step_end(self, model, metrics):
        self.log("spectrum", torch.linalg.svdvals(model.weight).sum())


class Streamed(Blocks):
    def train_data(self):
        return Lanes([Counting(lane) for lane in range(6)])


class Counting:
    def __init__(self, start):
        self.start = start

    def __iter__(self):
        return ((torch.arange(7) * n) % WORDS for n in itertools.count(self.start, 6))


class Growing(Blocks):
    """Two tasks, of which the second has more words. It is too large for the Fisher's `vmap`."""

    def build_model(self):
        return Network(words=14_000 + 3 * (self.task == "b"))

    def train_data(self):
        return torch.randint(WORDS, (32, 3))

    def distribution(self, model, batch):
        return Categorical(logits=self.logits(model, batch)[:, 0, :3])


def muon(model):
    return torch.optim.Muon([p.requires_grad_() for p in _only_matrices(model)], 0.01)


def _only_matrices(model):
    return [p for p in model.requires_grad_(False).parameters() if p.dim() == 2]


TASKS = {"tasks": ["a", "b"], "ewc_lambda": 10.0, "epochs": 1, "keep_optimizer": True}
KEPT = {
    "as it is": (Blocks, {}),
    "bf16": (Blocks, {"precision": "bf16"}),
    "fp16": (Blocks, {"precision": "fp16", "clip_value": 0.01}),
    "two threads": (Blocks, {"threads": 2}),
    "averaged weights": (Blocks, {"ema_decay": 0.8}),
    "EWC": (Blocks, TASKS),
    "EWC on a model that grows": (Growing, TASKS | {"ewc_examples": 32}),
    "an input that units share": (hidden(shared_input), {}),
    "layers that some shards skip": (hidden(dropped_layers), {}),
    "a layer that none uses": (hidden(lambda model, x: model.blocks[1:](x)), {}),
    "more calls in some shards": (hidden(generating), {}),
    "two calls": (hidden(lambda model, x: model.blocks(x) + model.blocks(x.flip(1))), {}),
    "a derivative": (hidden(with_a_derivative), {}),
    "weights read outside their layers": (hidden(weights_read_outside), {}),
    "weights from parameters()": (hidden(from_parameters), {}),
    "its own backward pass, and hooks on gradients": (Adversarial, {}),
    "a weight for TorchScript and torch's constructors": (hidden(past_python), {}),
    "a saved input that gets other values": (hidden(binarized), {}),
    "gradients in evaluation": (Attacked, {"eval_batch_size": 4}),
    "weights that share their memory": (Aliasing, {}),
    "weight decay by hand": (Decaying, {}),
    "a backup that becomes the weights": (RollingBack, {}),
    "weights from NumPy, and a view in garbage": (Swapping, {}),
    "a derivative by torch.func": (hidden(with_a_tangent), {}),
    "a cast that is changed": (hidden(rounded), {}),
    "two units' weights in the backward pass": (hidden(hooked), {}),
    "parameters that are known elsewhere": (KnownElsewhere, {}),
    "no unit but the model": (OneLayer, {}),
    "a scripted block": (with_block(lambda: torch.jit.script(nn.Linear(WIDTH, WIDTH))), {}),
    "a weight seen by NumPy": (hidden(seen_by_numpy), {}),
    "checkpointing": (hidden(lambda m, x: recomputed(m, x, False)), {"precision": "bf16"}),
    "reentrant checkpointing": (hidden(lambda m, x: recomputed(m, x, m.training)), {}),
    "checkpointing over units": (
        hidden(lambda m, x: checkpoint_sequential([*m.blocks, m.blocks[0]], 2, x, False)),
        {},
    ),
    "checkpointing within a unit": (with_block(Recomputing), {}),
    "a function that keeps a weight": (with_block(OwnFunction), {}),
    "weight norm": (with_block(lambda: parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH))), {}),
    "a view of a weight": (ReturnsAView, {}),
    "a write to a layer's output": (InPlaceOnAView, {}),
    "torch's encoder": (Encoder, {}),
    "parameters that stay whole": (PartlyWhole, {}),
    "a loss over the whole batch": (Contrastive, {}),
    "two optimizers": (TwoOptimizers, {}),
    "hooks": (Meddling, {}),
    "lanes": (Streamed, {"steps_per_epoch": 3}),
    "Adafactor": (optimized(lambda m: torch.optim.Adafactor(m.parameters())), {}),
    "Muon": (optimized(muon), {}),
    "foreach": (optimized(lambda m: torch.optim.NAdam(m.parameters(), foreach=True)), {}),
    "LBFGS": (optimized(lambda m: torch.optim.LBFGS(m.parameters(), 0.1, 2)), {"epochs": 1}),
    "schedule-free": (optimized(lambda m: schedulefree.AdamWScheduleFree(m.parameters())), {}),
}


class KeepsAView(Blocks):
    def hidden(self, model, x):
        self.seen = model.blocks[0].key.weight.detach()
        return model.blocks(x)


class ByAddress(Blocks):
    def on_epoch_start(self, model):
        self.log("weights", len({p.data_ptr() for p in model.parameters()}))


class Traced(Blocks):
    def on_epoch_start(self, model):
        torch.jit.trace(copy.deepcopy(model.head), torch.ones(WIDTH))
        torch.jit.trace(model.blocks[0], torch.ones(1, WIDTH))


class Scripted(Blocks):
    def on_epoch_start(self, model):
        torch.jit.script(model.head).save_to_buffer()


class Transposing(Blocks):
    def on_epoch_start(self, model):
        weight = model.blocks[0].key.weight
        weight.data = torch.linalg.qr(weight.data).Q


def twice(model, x):
    return recomputed(model, recomputed(model, x, True), True)


def reads_a_gradient(model, x):
    x.register_hook(lambda gradient: gradient * model.blocks[2].gain.grad.norm())
    return model.blocks(x)


REFUSED = {
    "changes blocks.0.key.weight": (with_block(Writing), {}),
    "a view of blocks.0.key.weight is kept": (KeepsAView, {}),
    "the address of table.weight": (ByAddress, {}),
    "grad is read or added to after": (hidden(twice), {}),
    "blocks.2.gain.grad is read": (hidden(reads_a_gradient), {}),
    "the live model is traced": (Traced, {}),
    "memory is read directly": (Scripted, {}),
    "gets other strides": (Transposing, {}),
    "trainer.compile": (Blocks, {"compile": True}),
    "arithmetic=universal": (Blocks, {"arithmetic": "universal"}),
    "the model is compiled": (with_block(lambda: torch.compile(Block())), {}),
}
