"""Universal arithmetic against float64, within the bounds that docs/universal.md states."""

import contextlib
import math
import threading
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import mpmath
import numpy as np
import pytest
import torch
from reprotrain.universal.mode import universal_arithmetic
from reprotrain.universal.operations import KERNELS
from torch import nn
from torch.nn import functional as F
from universal_cases import CASES, computed, random_draws

from reprotrain import ReprotrainError
from reprotrain.universal import mode, products, scalars

U = 2.0**-24  # the most that one rounding to float32 changes a number by, as a share
INF, NAN = math.inf, math.nan
SPECIAL = [0.0, -0.0, INF, -INF, NAN, 1.0, -1.0, 1e-45, -1e-45, 3e38, -3e38]


@pytest.fixture(autouse=True)
def seeded_on_one_thread():
    threads = torch.get_num_threads()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def universally(function, *arguments):
    with universal_arithmetic():
        return function(*arguments)


def wide_ranging(*shape, decades):
    return (torch.randn(shape).double() * 10 ** (decades * (2 * torch.rand(shape) - 1))).float()


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients_are_float64s(name):
    found, wanted = universally(computed, name), computed(name, torch.float64)
    assert [x.dtype for x in found] == [x.dtype for x in computed(name)]
    for ours, true in zip(found, wanted, strict=True):
        largest = true.double().abs().max().item() if true.numel() else 0
        torch.testing.assert_close(ours.double(), true.double(), rtol=0, atol=32 * U * largest)


def test_those_cases_use_every_kernel(monkeypatch):
    used, handler_for = set(), mode._handler_for

    def noting(operation):
        name = str(operation).split(".")[1]
        used.add(KERNELS.get(name) or KERNELS.get(name.removesuffix("_")))
        return handler_for(operation)

    monkeypatch.setattr(mode, "_handler_for", noting)
    with universal_arithmetic():
        for name in CASES:
            computed(name)
        random_draws("cpu")
    assert [name for name, kernel in KERNELS.items() if kernel not in used] == []


FUNCTIONS = {
    name: getattr(torch, name)
    for name in """exp exp2 expm1 log log2 log10 log1p sqrt rsqrt reciprocal sin cos tan erf erfc
    erfinv sigmoid tanh atanh""".split()
} | {
    "softplus": F.softplus,
    "logsigmoid": F.logsigmoid,
    "silu": F.silu,
    "mish": F.mish,
    "elu": F.elu,
    "power": lambda x: x**1.75,
    "odd power": lambda x: x**-5,
}


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_function_is_within_a_few_roundings_of_its_input_and_result(name, dtype):
    function, limits = FUNCTIONS[name], torch.finfo(dtype)
    x = [torch.randn(70_000) * 3, torch.randn(3000) * 50, wide_ranging(3000, decades=44)]
    x = torch.cat([*x, torch.rand(3000), torch.tensor(SPECIAL)]).double().requires_grad_()
    true = function(x)
    [slope] = torch.autograd.grad(true.sum(), x)
    true, found = true.detach(), universally(function, x.detach().to(dtype)).double()
    is_finite = true.to(dtype).isfinite()
    torch.testing.assert_close(
        found[~is_finite], true.to(dtype).double()[~is_finite], equal_nan=True
    )
    # What rounding the input once would change. Angles are exact, however large.
    moved = 0 if name in ("sin", "cos", "tan") else (x.detach() * slope).nan_to_num(0, 0, 0).abs()
    roundings = 6 if dtype is torch.float32 else 12 + 200 * ("power" in name)
    allowed = roundings * limits.eps / 2 * (true.abs() + moved) + 1000 * limits.tiny
    assert ((found - true).abs() <= allowed)[is_finite].all()


def test_powers_of_special_numbers():
    x, y = torch.cartesian_prod(*[torch.tensor([*SPECIAL, 2, -2, 0.5, -0.5, 3])] * 2).T
    true = torch.from_numpy(np.float32([c_power(a, b) for a, b in zip(x, y, strict=True)]))
    torch.testing.assert_close(universally(torch.pow, x, y), true, equal_nan=True)


def c_power(a, b):
    with np.errstate(all="ignore"):
        return np.float32(np.float64(a) ** np.float64(b))


@pytest.mark.parametrize("length", [1, 3, 100, 4096, 4097, 100_000])
@pytest.mark.parametrize(("left", "right"), [(1, 1), (1e-42, 1e30), (1e17, 1e17), (1e-20, 1e-21)])
@pytest.mark.parametrize("decades", [0, 1])
def test_a_product_is_within_its_bound(length, left, right, decades):
    a, b = (wide_ranging(n, length, decades=decades) * s for n, s in ((9, left), (12, right)))
    found, (a, b) = universally(torch.mm, a, b.T), (a.double(), b.double())
    true, lengths = a @ b.T, a.norm(dim=1)[:, None] * b.norm(dim=1)
    errors = ((found - true).abs() - U * true.abs() - 2.0**-150) / lengths
    assert errors.max() <= U * math.sqrt(min(length, 4096)) / 2  # at worst
    assert errors.max() <= U  # and in practice


def test_features_of_unlike_sizes_lose_nothing():
    sizes = 10 ** torch.linspace(-15, 15, 50)
    unlike = torch.randn(20, 50) * sizes, torch.randn(50, 30) / sizes[:, None]
    scattered = wide_ranging(20, 50, decades=15), wide_ranging(50, 30, decades=15)
    for a, b in unlike, scattered, (torch.tensor([[1e8, 1.0]]), torch.tensor([[0.0], [1.0]])):
        found = universally(torch.mm, a, b)
        assert ((found - a.double() @ b.double()).abs() <= U * (a.abs() @ b.abs()) * 1.01).all()
        assert torch.equal(universally(torch.mm, b.T, a.T).T, found)


@pytest.mark.parametrize("length", [1, 7, 4096])
def test_the_sums_are_exact_even_if_all_terms_have_one_sign(length):
    """Each length lies just under a power of two, where the grid has the least room."""
    a = torch.rand(6, length) + 1
    a *= (1 - torch.linspace(4.9e-4, 5e-4, 6)[:, None]) / a.norm(dim=1, keepdim=True)
    for x in (a, a * math.sqrt(2)):
        rounded = torch.as_tensor(products._rounded(x, -1).values)
        rows = [[*map(Fraction, row)] for row in rounded.tolist()]
        exact = [sum(v * v for v in row) for row in rows]
        assert [*map(Fraction, (rounded @ rounded.T).diag().tolist())] == exact
        assert [*map(Fraction, (rounded * rounded).cumsum(1)[:, -1].tolist())] == exact


def test_a_length_that_is_too_close_to_tell_gets_the_same_grid(monkeypatch):
    a, b = torch.randn(50, 30), torch.randn(30, 40)
    usual = products.product(a, b)
    monkeypatch.setattr(products, "_DOUBT", 0.4)
    assert torch.equal(products.product(a, b), usual)


def test_products_and_sums_of_what_is_not_finite():
    values = torch.tensor([0.0, 1, -2, 3, 1, -1, 2, INF, -INF, NAN])
    a, b = values[torch.randint(10, (60, 3))], values[torch.randint(10, (3, 60))]
    terms = a[:, :, None] * b
    for found in universally(lambda: (a @ b, terms.sum(1), terms.cumsum(1)[:, -1])):
        torch.testing.assert_close(found, terms.sum(1), equal_nan=True, rtol=0, atol=0)


def test_a_matrix_that_is_kept_follows_a_write_that_torch_does_not_see():
    x, weight = torch.randn(2, 300), torch.randn(300, 300)
    with universal_arithmetic():
        first = x @ weight
        assert products._cache
        weight.numpy()[:] *= 2
        assert torch.equal(x @ weight, first * 2)


@pytest.mark.parametrize("length", [2, 1023, 1_000_001])
@pytest.mark.parametrize("scale", [1, 1e-40, 1e25])
def test_sums_and_norms_are_within_their_bounds(length, scale):
    x, keys = wide_ranging(length, decades=3) * scale, torch.zeros(length, dtype=torch.int64)
    with universal_arithmetic():
        sums, norm = [x.sum(), torch.zeros(1).index_add(0, keys, x), x.cumsum(0)[-1]], x.norm()
    x = x.double()
    for found in sums:
        assert (found - x.sum()).abs() <= 2 * math.log2(length) * U * x.abs().sum()
    assert (norm - x.norm()).abs() <= U * x.norm() + 2.0**-150


def test_softmax_and_norms_of_extreme_rows():
    x = torch.randn(6, 3000) * torch.tensor([1e-40, 1e-10, 1, 30, 1e10, 1e17])[:, None]
    masked = torch.tensor([[0, -INF, 1], [-INF] * 3, [INF, 0, 1], [NAN, 0, 1]])
    for function in F.softmax, F.log_softmax, lambda x, _: F.layer_norm(x, x.shape[1:]):
        for rows in x, masked:
            found, true = universally(function, rows, 1).double(), function(rows.double(), 1)
            torch.testing.assert_close(found, true, rtol=16 * U, atol=8 * U, equal_nan=True)


def test_ties_and_signed_zeros_have_one_answer():
    x, zeros = torch.tensor([1.0, 2] * 50), torch.tensor([-0.0, 0.0, -0.0] * 20)
    with universal_arithmetic():
        assert x.topk(5).indices.tolist() == x.long().topk(5).indices.tolist() == [1, 3, 5, 7, 9]
        assert x.argsort(descending=True)[:50].tolist() == [*range(1, 100, 2)]
        assert zeros.sort().indices.tolist() == [*range(60)]
        chosen = zeros.max(), zeros.amin(0), zeros.relu(), zeros.minimum(-zeros), zeros.clamp(0, 1)
        chosen += (zeros[None] @ -zeros.abs()[:, None].abs(),)
        whole = torch.tensor([NAN, 1e30, -INF, -2.7]).int()
        assert torch.tensor([NAN]).sum(dtype=torch.int32) == 0
        assert torch.ones(2).copysign(torch.tensor([NAN, -NAN])).tolist() == [1, 1]
    assert not any(each.signbit().any() for each in chosen)
    assert whole.tolist() == [0, 2**31 - 1, -(2**31), -2]


def test_draws_have_their_distributions_and_follow_the_generator():
    n, weights = 100_000, torch.tensor([0.5, 0, 0.125, 0.375])
    with universal_arithmetic():
        normal, uniform, dropped = torch.randn(n), torch.rand(n), F.dropout(torch.ones(n), 0.3)
        waits, dice = torch.empty(n).exponential_(2), torch.randint(-1, 3, [n])
        chosen = weights.multinomial(n, True), weights.expand(n, 4).multinomial(2)[:, 0]
        coins, order = weights.expand(n, 4).bernoulli(), torch.randperm(n)
        own = [torch.randn(5, generator=torch.Generator().manual_seed(s)) for s in (1, 1, 2)]
    ranks = torch.linspace(0, 1, n)
    for shares in torch.special.ndtr(normal), uniform, 1 - (-2 * waits).exp():
        assert (shares.sort().values - ranks).abs().max() < 0.006
    assert abs(torch.corrcoef(normal.view(2, -1))[0, 1]) < 0.02
    for found in (*(each.bincount() / n for each in chosen), coins.mean(0)):
        assert found.tolist() == pytest.approx(weights.tolist(), abs=0.006) and found[1] == 0
    assert ((dice + 1).bincount() / n).tolist() == pytest.approx([0.25] * 4, abs=0.006)
    assert [dropped.mean(), dropped.eq(0).float().mean()] == pytest.approx([1, 0.3], abs=0.01)
    assert order.sort().values.tolist() == [*range(n)] != order.tolist()
    assert torch.equal(*own[:2]) and not torch.equal(*own[1:])


def test_pythons_functions_are_rounded_once_and_are_given_back():
    usual, numbers = math.exp, torch.rand(50).double().tolist()
    for name in scalars.PRECISE:
        arguments = [[x, 0.7][: 1 + (name in ("pow", "atan2", "hypot"))] for x in numbers]
        arguments = [[x + 1 for x in each] for each in arguments] if name == "acosh" else arguments
        with universal_arithmetic():
            found = [getattr(math, name)(*each) for each in arguments]
        assert found == pytest.approx([getattr(math, name)(*each) for each in arguments], 1e-13)
    with universal_arithmetic():
        found = [math.cos(x) for x in numbers]
        assert (math.pow(-2, 3), math.log(8, 2), math.exp(-INF), math.hypot(3, 0, 4)) == (
            -8,
            3,
            0,
            5,
        )
        with pytest.raises(ValueError, match=r"domain|positive"):
            math.log(-1)
    with mpmath.workprec(300):
        assert found == [float(mpmath.cos(x)) for x in numbers] and math.exp is usual


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (lambda x: x.lgamma(), "aten.lgamma"),
        (lambda x: x.long().atan(), "aten.atan"),
        (lambda x: x.long().geometric_(0.5), "aten.geometric_"),
        (lambda x: torch.linalg.qr(x), "aten.linalg_qr"),
        (lambda x: x.bfloat16() + 1, "aten.add for torch.bfloat16"),
        (lambda x: x.double() @ x.double(), "aten.mm for torch.float64"),
        (lambda x: x.to_sparse() @ x, "aten.mm for torch.sparse_coo"),
        (lambda x: x.cfloat().abs(), "aten.abs for torch.complex64"),
    ],
)
@pytest.mark.parametrize("context", [torch.enable_grad, torch.inference_mode])
def test_what_is_not_known_is_refused_with_its_name_and_line(function, name, context):
    with pytest.raises(ReprotrainError) as caught, context():
        universally(function, torch.ones(2, 2))
    line = function.__code__.co_firstlineno
    assert f"has no {name}," in str(caught.value) and f"{__file__}, line {line}:" in str(
        caught.value
    )


def test_threads_inference_mode_and_eval_mode_do_not_escape_it():
    model = nn.Sequential(
        nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), nn.GRU(8, 8)
    ).eval()
    x, found = torch.randn(3, 5, 8), []
    native = model(x)[0]
    with universal_arithmetic():
        usual = model(x)[0]
        with torch.inference_mode():
            found.append(model(x)[0])
        thread = threading.Thread(target=lambda: found.append(model(x)[0]))
        thread.start()
        thread.join()
    assert [torch.equal(each, usual) for each in (*found, native)] == [True, True, False]
    assert torch.equal(model(x)[0], native)


def test_a_thread_from_before_may_enter_it_too_and_stay_for_longer():
    x = torch.randn(1000)
    with ThreadPoolExecutor(1) as pool:
        other = universal_arithmetic()
        native = pool.submit(x.exp).result()
        with universal_arithmetic():
            ours = x.exp()
            pool.submit(other.__enter__).result()
        found = pool.submit(x.exp).result()
        pool.submit(other.__exit__, None, None, None).result()
        torch.backends.mkldnn.enabled = True  # as a run's own flags do, last of all
        assert torch.equal(found, ours) and not torch.equal(ours, native)
        assert torch.equal(pool.submit(x.exp).result(), native)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.sum(2),
        lambda x: x.var(-3),
        lambda x: x.expand(4, 3, 3).bmm(x[None]),
        lambda x: F.nll_loss(x, x[:, :1].long()),
        lambda x: F.cross_entropy(x, x[0].long(), torch.ones(4)),
    ],
)
def test_what_torch_takes_for_a_mistake_is_one(function):
    for context in contextlib.nullcontext, universal_arithmetic:
        with pytest.raises((IndexError, RuntimeError)), context():
            function(torch.ones(3, 3))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: nn.BatchNorm1d(6)(x[0].transpose(1, 2)),
        lambda x: nn.BatchNorm2d(4)(x.to(memory_format=torch.channels_last)),
        lambda x: F.scaled_dot_product_attention(*[x.transpose(1, 2)] * 3),
        lambda x: F.scaled_dot_product_attention(x, x, x),
        lambda x: x.transpose(0, 2).exp(),
    ],
)
def test_results_lie_in_memory_as_torchs_so_that_views_work(function):
    x = torch.randn(2, 4, 5, 6)
    assert universally(function, x).stride() == function(x).stride()
