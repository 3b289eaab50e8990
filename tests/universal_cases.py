"""A use of each operation that universal arithmetic has: a function, and its inputs' shapes.

They are compared with float64 for accuracy, and their digests with those of other machines.
"""

import math

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence

from reprotrain.torch_private import tree_leaves

V, M, IMAGES = (37,), (7, 11), (3, 4, 9, 8)
ROWS = torch.tensor([3, 0, 3, 3, 6, 1, 3, 3, 0])
CLASSES, STARTS = torch.tensor([1, 10, 0, 3, 3, 7, 2]), torch.tensor([0, 2, 2, 7])


def at(indices, x):
    return indices.to(x.device)


def layer(make, *shapes, call=lambda run, *inputs: run(*inputs)):
    """A module, whose parameters are further inputs."""
    with torch.device("meta"):
        module = make()
    names, sizes = zip(*((n, p.shape) for n, p in module.named_parameters()), strict=True)

    def function(*inputs):
        weights = {n: w * 0.4 for n, w in zip(names, inputs[len(shapes) :], strict=True)}
        return call(
            lambda *a, **k: torch.func.functional_call(module, weights, a, k),
            *inputs[: len(shapes)],
        )

    return function, *shapes, *sizes


def packed(run, x):
    output, state = run(pack_padded_sequence(x, [2, 5, 4], enforce_sorted=False))
    return output.data, state


def batch_norm(training):
    def function(x, weight, bias):
        means, variances = x.new_full((4,), 0.5), x.new_full((4,), 2)
        return F.batch_norm(x, means, variances, weight, bias, training), means, variances

    return function, IMAGES, (4,), (4,)


def bag(mode, **options):
    return lambda table: F.embedding_bag(
        at(ROWS, table), table, at(STARTS, table), mode=mode, **options
    ), M


def optimizer(kind, **options):
    def function(start, gradients):
        weights = [start.detach().clone(), start.detach()[0].clone()]
        steps = kind(weights, lr=0.1, weight_decay=0.1, **options)
        for gradient in gradients.detach():
            weights[0].grad, weights[1].grad = gradient.clone(), gradient[1].clone()
            nn.utils.clip_grad_norm_(weights, 5.0, foreach=True)
            steps.step()
        return weights

    return function, M, (4, *M)


def rotary(x, angle):
    turned = torch.view_as_complex(x) * torch.polar(angle.detach().abs(), angle.detach())
    return torch.view_as_real(turned + turned.conj())


def renormed(table):
    return F.embedding(at(ROWS, table), table.detach().clone(), max_norm=3.0)


def sparse(table):
    table = table.detach().requires_grad_()
    for rows in (ROWS, ROWS[:4]):
        F.embedding(at(rows, table), table, sparse=True).square().sum().backward()
    gradient = table.grad
    return table.detach().add(gradient, alpha=0.3), (gradient.coalesce() ** 2 / 3 * 2).to_dense()


def in_place_and_out(a, b):
    a, b = a.detach().clone(), b.detach()
    torch.addcmul(a, a, b, value=0.3, out=a).tanh_()
    return a, torch.max(b, 1, out=(b.new_empty(0), b.new_empty(0, dtype=torch.int64)))


def second_derivative(x, weight):
    y = F.gelu(F.layer_norm(x @ weight, [3])).softmax(1).square().sum()
    return torch.autograd.grad(y, x, create_graph=True)


def with_methods(names, *arguments):
    return lambda x: [getattr(torch, name)(x, *arguments) for name in names.split()]


def with_functions(names):
    return lambda x: [getattr(F, name)(3 * x) for name in names.split()]


def each_reduction(loss):
    return lambda *inputs: [loss(*inputs, reduction=how) for how in ("none", "mean", "sum")]


CASES = {
    "linear": (F.linear, (2, 5, 33), (6, 33), (6,)),
    "batched products": (
        lambda a, b, c: (a @ b, torch.baddbmm(c, a, b, beta=0.5, alpha=3)),
        (3, 4, 5),
        (3, 5, 2),
        (4, 2),
    ),
    "vectors": (
        lambda a, v, w: (a @ v, v @ v, torch.vdot(v, v), torch.addmv(w, a, v, alpha=2)),
        M,
        (11,),
        (7,),
    ),
    "conv1d": layer(lambda: nn.Conv1d(4, 6, 3, padding="same", dilation=2), (3, 4, 9)),
    "conv2d": layer(lambda: nn.Conv2d(4, 6, (3, 2), 2, (1, 2), groups=2), IMAGES),
    "conv3d": layer(lambda: nn.Conv3d(2, 3, 2, bias=False), (2, 2, 3, 4, 3)),
    "transposed": layer(lambda: nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2, dilation=2), IMAGES),
    "unfolding": (lambda x: x.unfold(1, 4, 2), M),
    "padding": (
        lambda x: [
            F.pad(y, [1, 2] * (y.dim() - 2), how)
            for y in (x[0], x, x[None])
            for how in ("reflect", "replicate", "circular")
        ],
        IMAGES,
    ),
    "max pooling": (
        lambda x: (
            F.max_pool1d(x[0], 2),
            F.max_pool2d(x, 3, 2, 1),
            F.max_pool3d(x, 2, 1),
            F.adaptive_max_pool2d(x, 5),
            F.adaptive_max_pool3d(x, 3),
        ),
        IMAGES,
    ),
    "mean pooling": (
        lambda x: (
            F.avg_pool1d(x[0], 2),
            F.avg_pool2d(x, 3, 2, 1, True),
            F.avg_pool2d(x, 2, 3, 1, True, False),
            F.avg_pool2d(x, 3, divisor_override=2),
            F.avg_pool3d(x, 2),
        ),
        IMAGES,
    ),
    "adaptive pooling": (
        lambda x: (
            F.adaptive_avg_pool2d(x, 1),
            F.adaptive_avg_pool2d(x, (5, 11)),
            F.adaptive_avg_pool3d(x, 3),
        ),
        IMAGES,
    ),
    "lstm": layer(
        lambda: nn.LSTM(4, 5, 2, batch_first=True, bidirectional=True, proj_size=3), (3, 5, 4)
    ),
    "packed lstm": layer(lambda: nn.LSTM(4, 5, bidirectional=True), (5, 3, 4), call=packed),
    "gru": layer(lambda: nn.GRU(4, 5, 2, bias=False), (5, 3, 4), (2, 3, 5)),
    "packed gru": layer(lambda: nn.GRU(4, 5, bidirectional=True), (5, 3, 4), call=packed),
    "rnn": layer(lambda: nn.RNN(4, 5, nonlinearity="relu"), (5, 3, 4)),
    "lstm cell": layer(lambda: nn.LSTMCell(4, 5), (3, 4)),
    "gru cell": layer(lambda: nn.GRUCell(4, 5), (3, 4), (3, 5)),
    "rnn cell": layer(lambda: nn.RNNCell(4, 5), (3, 4)),
    "attention": (
        lambda q, k, v, mask: [
            F.scaled_dot_product_attention(q, k, v, enable_gqa=True, **how)
            for how in (
                {"is_causal": True},
                {"attn_mask": mask.detach(), "scale": 0.3},
                {"attn_mask": mask > 0.8},
            )
        ],
        (2, 4, 5, 8),
        (2, 2, 5, 8),
        (2, 2, 5, 8),
        (5, 5),
    ),
    "transformer": layer(
        lambda: nn.TransformerEncoderLayer(8, 2, 16, 0.0, "gelu", batch_first=True), (2, 5, 8)
    ),
    "embedding": (
        lambda table: F.embedding(
            at(ROWS, table).view(3, 3), table, padding_idx=1, scale_grad_by_freq=True
        ),
        M,
    ),
    "short embedding": (renormed, M),
    "sparse embedding": (sparse, M),
    "summed bag": (
        lambda table, weights: F.embedding_bag(
            at(ROWS, table), table, at(STARTS, table), mode="sum", per_sample_weights=weights
        ),
        M,
        (9,),
    ),
    "mean bag": bag("mean", padding_idx=0),
    "max bag": bag("max"),
    "layer norm": (
        lambda x, w, b: (
            F.layer_norm(x, (9, 8), w, b),
            F.layer_norm(x[0, 0], (9, 8), w),
            F.rms_norm(x, (9, 8), w, 1e-5),
        ),
        IMAGES,
        (9, 8),
        (9, 8),
    ),
    "group norm": (
        lambda x, w, b: (F.group_norm(x, 2, w, b), F.instance_norm(x, weight=w, bias=b)),
        IMAGES,
        (4,),
        (4,),
    ),
    "batch norm": batch_norm(True),
    "fixed batch norm": batch_norm(False),
    "weight norm": (lambda v, g: torch._weight_norm(v, g), M, (7, 1)),
    "activations": (
        with_functions(
            "relu relu6 leaky_relu elu selu celu gelu silu mish softplus "
            "hardtanh hardsigmoid hardswish logsigmoid sigmoid tanh softsign"
        ),
        V,
    ),
    "more activations": (
        lambda x, w: (
            F.gelu(x, approximate="tanh"),
            F.glu(x),
            F.prelu(x, w),
            F.elu(x * 1, 0.5, True),
            F.softplus(x, 2, 1),
            x.sigmoid().logit(0.2),
        ),
        IMAGES,
        (4,),
    ),
    "softmax": (
        lambda x: (x.softmax(1), x.log_softmax(-1), x.logsumexp((0, 2)), x.logaddexp(x[0])),
        IMAGES,
    ),
    "cross entropy": (
        each_reduction(
            lambda x, w, **how: F.cross_entropy(
                x, at(CLASSES, x), w.detach().abs(), ignore_index=3, label_smoothing=0.1, **how
            )
        ),
        M,
        (11,),
    ),
    "pixels' cross entropy": (
        each_reduction(lambda x, y, **how: F.cross_entropy(x, y.argmax(1), **how)),
        IMAGES,
        IMAGES,
    ),
    "gaps": (
        lambda a, b: [
            each_reduction(f)(a, b) for f in (F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss)
        ],
        M,
        M,
    ),
    "binary": (
        lambda a, b, w: (
            F.binary_cross_entropy(a.sigmoid(), b.sigmoid(), w.detach()),
            F.binary_cross_entropy_with_logits(
                a, b.sigmoid(), w.detach(), pos_weight=w.detach().abs()
            ),
        ),
        M,
        M,
        (11,),
    ),
    "distances": (
        lambda a, b: (
            F.kl_div(a.log_softmax(1), b.softmax(1), reduction="batchmean"),
            F.cosine_similarity(a, b),
            F.normalize(a),
            F.triplet_margin_loss(a, b, a.flip(0)),
        ),
        M,
        M,
    ),
    "inputs used twice": (
        lambda a, b: (
            F.kl_div(a, b, reduction="sum", log_target=True),
            F.poisson_nll_loss(a, b.abs() + 0.1, full=True) + a.sum(),
            F.poisson_nll_loss(a.abs(), b, False),
            F.cosine_similarity(a, a * b) * F.cosine_similarity(a, a.flip(0)),
            F.cosine_embedding_loss(a, b, b[:, 0].detach().sign()),
            F.hinge_embedding_loss(a, b.detach().sign()),
            F.margin_ranking_loss(a, b, b.detach().sign()),
            F.multilabel_soft_margin_loss(a, b),
            F.gaussian_nll_loss(a, b, a * a + 1),
            F.cross_entropy(a, b.softmax(1), label_smoothing=0.1),
            F.pairwise_distance(a, b),
            torch.einsum("ij,ij,kj->ik", a, b, a),
        ),
        M,
        M,
    ),
    "adamw": optimizer(torch.optim.AdamW, fused=True),
    "amsgrad": optimizer(torch.optim.Adam, fused=True, amsgrad=True, maximize=True),
    "plain adam": optimizer(torch.optim.Adam, foreach=False),
    "adam on lists": optimizer(torch.optim.AdamW, foreach=True, amsgrad=True),
    "sgd": optimizer(torch.optim.SGD, momentum=0.9, nesterov=True, foreach=True),
    "rmsprop": optimizer(torch.optim.RMSprop, centered=True, foreach=False),
    # Each of these has another formula for lists of tensors, which torch would take on a GPU.
    **{name: optimizer(getattr(torch.optim, name)) for name in ("NAdam", "RAdam", "ASGD")},
    "functions": (
        with_methods("exp exp2 expm1 erf erfc sin cos abs sign sgn floor ceil round trunc frac"),
        V,
    ),
    "of positives": (
        lambda x: with_methods("log log2 log10 log1p sqrt rsqrt reciprocal")(x.abs() + 0.1),
        V,
    ),
    "of small ones": (lambda x: with_methods("erfinv tan")(x.tanh() * 0.9), V),
    "powers": (
        lambda x, y: [
            *(x.abs().add(0.5) ** n for n in (1, 2, 3, 0.5, -0.5, -1, -2, 1.7, y)),
            x**5,
            1.5**x,
            torch.xlogy(x, y.abs()),
        ],
        V,
        V,
    ),
    "arithmetic": (
        lambda a, b, c: (
            a.add(b, alpha=0.3),
            a.sub(b, alpha=3),
            torch.rsub(a, b, alpha=0.3),
            a / 7,
            a.addcmul(b, c, value=0.3),
            a.addcdiv(b, c.abs() + 1, value=3),
            a.lerp(b, 0.3),
            a.lerp(b, 0.8),
            a.lerp(b, c),
            a.copysign(b),
            a.round(decimals=1),
        ),
        V,
        V,
        V,
    ),
    "remainders": (
        lambda x: (
            x % 0.5,
            x.fmod(0.5),
            x.detach() // 0.5,
            [x.div(0.5, rounding_mode=how) for how in ("floor", "trunc")],
        ),
        V,
    ),
    "choosing": (
        lambda a, b: (
            a.clamp(-0.5, 0.7),
            a.clamp(min=b),
            a.clamp_min(0),
            a.clamp_max(0),
            a.maximum(b),
            a.minimum(b),
            a.fmax(b),
            a.fmin(b),
        ),
        V,
        V,
    ),
    "ranges": (
        lambda x: (
            torch.arange(0.5, 9, 0.3, device=x.device),
            torch.linspace(-1, 2, 23, device=x.device),
            torch.arange(9, device=x.device) / 7,
            (x * 9).long(),
        ),
        V,
    ),
    "complex": (rotary, (7, 2), (7,)),
    "sums": (
        lambda x: (
            x.sum(),
            x.sum((0, 3)),
            x.mean(-2, True),
            x.nansum(1),
            x.prod(1),
            x.cumsum(2),
            x.cumprod(1),
            x.double().sum(2),
            x[:0].sum(0),
            x[0, 0, 0, 0].sum(0),
        ),
        IMAGES,
    ),
    "spreads": (
        lambda x: (
            x.var(),
            x.std(1, correction=0),
            torch.var_mean(x, 0),
            torch.std_mean(x, 1, keepdim=True),
            [x.norm(p, 1) for p in (0, 1, 2, 3, torch.inf)],
            x.norm(),
        ),
        M,
    ),
    "ordering": (
        lambda x: (
            x.sort(0, True),
            x.topk(3),
            x.topk(11, 1, False),
            x.median(),
            x.median(1),
            x.max(),
            x.min(1),
            x.amax(0),
            x.amin(1),
            x.detach().aminmax(dim=1),
            x.argmax(),
            x.argmin(0),
            x.detach().round().unique(return_counts=True),
        ),
        M,
    ),
    "indexing": (
        lambda x, y: (
            x[at(ROWS, x)],
            x[:, at(ROWS, x)],
            x[x > 0],
            x.index_select(1, at(ROWS, x)),
            x.index_add(0, at(ROWS, x), y, alpha=2),
            x.gather(0, at(ROWS, x).view(3, 3)),
            x.repeat(2, 3),
        ),
        M,
        (9, 11),
    ),
    "scattering": (
        lambda x, y: [
            x.scatter(0, at(STARTS[:2], x)[None], y[:1, :2]),
            *(
                x.scatter_reduce(0, at(ROWS, x).view(3, 3), y, how, include_self=own)
                for how in ("sum", "mean", "amax")
                for own in (True, False)
            ),
        ],
        M,
        (3, 3),
    ),
    "resizing": (
        lambda x: [
            F.interpolate(y, mode=mode, **how)
            for y, linear in ((x[0], "linear"), (x, "bilinear"), (x[None], "trilinear"))
            for mode, how in (
                ("nearest", {"scale_factor": 2}),
                ("nearest", {"size": 5}),
                (linear, {"scale_factor": 1.7}),
                (linear, {"size": 5, "align_corners": True}),
            )
        ],
        IMAGES,
    ),
    "patches": (
        lambda x: (
            F.unfold(x, 3, 1, 1, 2),
            F.fold(x[0, :, :, :6], (3, 3), 3, 1, 1, (2, 1)),
            x.take(at(ROWS, x)),
        ),
        IMAGES,
    ),
    "odds and ends": (
        lambda x: (
            x.sinh(),
            x.cosh(),
            (x / 3).atanh(),
            x.trace(),
            x.diag(),
            x.signbit(),
            F.softshrink(x),
            F.hardshrink(x),
        ),
        M,
    ),
    "small integers": (
        lambda x: (
            x.sub((x.abs() * 99).byte(), alpha=3),
            x.addcmul(*[(x.abs() * 99).byte()] * 2, value=3),
        ),
        V,
    ),
    "in place and out": (in_place_and_out, M, M),
    "second derivative": (second_derivative, M, (11, 3)),
}


def random_draws(device):
    x, chances = torch.empty(7, 11, device=device), torch.linspace(0, 1, 77, device=device)
    leaf = chances.clone().requires_grad_()
    return [
        *(make(7, 11, device=device) for make in (torch.rand, torch.randn)),
        *(make(x) for make in (torch.rand_like, torch.randn_like)),
        *(torch.randint(-3, 9, [9], device=device), torch.randint_like(x, 5)),
        *(torch.randperm(9, device=device), torch.normal(chances, 2.0), chances.bernoulli()),
        *(x.double().uniform_(-1, 3), x.clone().exponential_(2), x.long().random_()),
        *(chances.multinomial(9, again) for again in (False, True)),
        x.clone().normal_(1, 2),
        torch.autograd.grad(F.dropout(leaf, 0.3).sum(), leaf)[0],
        *(F.dropout(chances, 0.3), F.dropout(chances.clone(), 0.3, inplace=True)),
    ]


def computed(name, dtype=torch.float32, device="cpu"):
    """The outputs and the gradients. The inputs are of whole numbers, which no machine rounds."""
    function, *shapes = CASES[name]
    generator = np.random.PCG64(0)

    def numbers(shape):
        whole = generator.random_raw(math.prod(shape)).astype(np.int64) >> 42
        return torch.from_numpy(whole).to(device, dtype).view(shape) / 2**20

    inputs = [numbers(shape).requires_grad_() for shape in shapes]
    outputs = tree_leaves(function(*inputs))
    gradients = [
        torch.autograd.grad(y, inputs, numbers(y.shape).to(y.dtype), True, allow_unused=True)
        for y in outputs
        if y.requires_grad
    ]
    return [x.detach().clone() for x in tree_leaves([outputs, gradients]) if x is not None]
