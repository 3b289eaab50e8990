"""Each layer against its plain formula: values and gradients."""

import itertools

import pytest
import torch
from reprotrain.recipes.layers import softmax_loss
from reprotrain.recipes.layers.bilstm import BiLSTM
from reprotrain.recipes.nmt_brnn.config import BrnnConfig
from reprotrain.recipes.nmt_brnn.model import Brnn
from reprotrain.recipes.nmt_brnn.search import _top
from reprotrain.recipes.tagger.crf import Crf
from reprotrain.recipes.text.batching import length_mask
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from reprotrain.kernels import product


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_alike(tuned, plain, inputs):
    inputs, direction = list(inputs), torch.randn_like(plain)
    torch.testing.assert_close(tuned, plain, atol=1e-4, rtol=1e-4)
    ours, theirs = (
        torch.autograd.grad(y, inputs, direction, materialize_grads=True) for y in (tuned, plain)
    )
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_the_fused_loss(smoothing, monkeypatch):
    monkeypatch.setattr(softmax_loss, "CHUNK", 44)
    layer, hidden, target = (
        nn.Linear(5, 11),
        torch.randn(9, 5, requires_grad=True),
        torch.randint(11, (9,)),
    )
    total, nll, hits = softmax_loss.softmax_loss(
        hidden, layer.weight, layer.bias, target, smoothing
    )
    plain = F.cross_entropy(layer(hidden), target, reduction="sum", label_smoothing=smoothing)
    assert_alike(total, plain, [hidden, *layer.parameters()])
    torch.testing.assert_close(nll, F.cross_entropy(layer(hidden), target, reduction="none"))
    assert torch.equal(hits, layer(hidden).argmax(1) == target)


def test_the_product_and_the_top_k():
    a, b = torch.randn(64, 128), torch.randn(128, 2100)
    for right in (b, b.T.contiguous().T):
        torch.testing.assert_close(product(a, right), a @ b, atol=1e-4, rtol=1e-4)
    assert torch.equal(_top(b, 5)[1], b.topk(5).indices)


def test_the_bilstm_is_torchs_own_on_packed_rows():
    ours, plain = BiLSTM(3, 4, 2, 0.0), nn.LSTM(3, 2, 2, batch_first=True, bidirectional=True)
    for name, parameter in plain.named_parameters():
        kind, _, place = name.rpartition("_l")
        side = ours.leftward if place.endswith("reverse") else ours.rightward
        parameter.data = getattr(side[int(place[0])], f"{kind}_l0").data
    x, lengths = torch.randn(3, 5, 3, requires_grad=True), torch.tensor([2, 5, 3])

    def expected():
        packed, (h, _) = plain(pack_padded_sequence(x, lengths, True, False))
        return pad_packed_sequence(packed, True)[0][length_mask(lengths, 5)], torch.cat(
            [h[2], h[3]], 1
        )

    assert_alike(ours(x, lengths)[0][length_mask(lengths, 5)], expected()[0], [x])
    assert_alike(ours.outputs(x, lengths)[length_mask(lengths, 5)], expected()[0], [x])
    assert_alike(ours(x, lengths)[1][1][0], expected()[1], [x])


def plain_decoder(model, source, target):
    """One sentence, written as OpenNMT-py's documentation gives it."""
    decoder = model.decoder
    (memory,), (feed, hs, cs) = model.encoder(source[None], torch.tensor([len(source)]))
    for token in target:
        x = torch.cat([decoder.embedding(token)[None], feed], 1)
        for depth, cell in enumerate(decoder.cells):
            of_input, of_state = cell.weight.chunk(2, 1)
            of_input = of_input if depth else torch.cat([decoder.word_gates.weight, of_input], 1)
            state = hs[depth], cs[depth]
            hs[depth], cs[depth] = torch.lstm_cell(
                x, state, of_input, of_state, cell.input_bias, cell.hidden_bias
            )
            x = hs[depth]
        context = (decoder.attention_in(x) @ memory.T).softmax(1) @ memory
        feed = decoder.attention_out(torch.cat([context, x], 1)).tanh()
        yield feed[0]


def test_the_decoder():
    model = Brnn(9, 9, BrnnConfig(width=6, init_range=0.5)).eval()
    source, lengths = torch.randint(9, (3, 4)), torch.tensor([2, 4, 3])
    targets = [torch.randint(9, (n,)) for n in (4, 2, 1)]
    places = [(row, step) for step in range(4) for row in range(3) if step < len(targets[row])]
    tuned = model(source, lengths, torch.stack([targets[r][t] for r, t in places]), [3, 2, 1, 1])
    plain = [
        list(plain_decoder(model, source[row, : lengths[row]], targets[row])) for row in range(3)
    ]
    assert_alike(tuned, torch.stack([plain[r][t] for r, t in places]), model.parameters())


def test_the_crf_against_all_paths():
    crf, emissions = Crf(3), torch.randn(3, 4, 3, requires_grad=True)
    for parameter in crf.parameters():
        nn.init.normal_(parameter)
    tags, lengths = torch.randint(3, (3, 4)), torch.tensor([4, 1, 3])

    def score(row, path):
        moves = sum(crf.transitions[a, b] for a, b in itertools.pairwise(path))
        return (
            crf.first[path[0]]
            + moves
            + crf.last[path[-1]]
            + emissions[row, range(len(path)), path].sum()
        )

    every = [
        {p: score(row, list(p)) for p in itertools.product(range(3), repeat=n)}
        for row, n in enumerate([4, 1, 3])
    ]
    plain = [
        torch.stack(list(paths.values())).logsumexp(0)
        - paths[tuple(tags[row, : lengths[row]].tolist())]
        for row, paths in enumerate(every)
    ]
    assert crf.decode(emissions, lengths) == [list(max(paths, key=paths.get)) for paths in every]
    assert_alike(crf(emissions, tags, lengths), torch.stack(plain), [emissions, *crf.parameters()])


NO_DROPOUT = {"dropout": 0.0, "embedding_dropout": 0.0}


def decoder_and_batch(layers):
    model = Brnn(9, 9, BrnnConfig(width=6, layers=layers, init_range=0.5, **NO_DROPOUT))
    batch = torch.randint(9, (3, 4)), torch.tensor([2, 4, 3]), torch.randint(9, (9,)), [3, 3, 2, 1]
    return model, batch


@pytest.mark.parametrize("layers", [1, 3])
def test_the_decoder_with_its_own_backward_pass(layers):
    model, batch = decoder_and_batch(layers)
    assert_alike(model.train()(*batch), model.eval()(*batch), model.parameters())


def test_that_decoder_with_dropout():
    """Both are given the same masks: for each position, between layers and at the end."""
    model, batch = decoder_and_batch(layers=3)
    factors = F.dropout(torch.ones(3, 9, 6), 0.5)
    masks = iter([factors, *(mask for place in factors.split(batch[3], 1) for mask in place)])
    model.decoder.dropout.register_forward_hook(lambda _, __, x: x * next(masks))
    assert_alike(model.train()(*batch), model.eval()(*batch), model.parameters())


def test_its_second_derivative_is_there_in_eval_mode_and_refused_in_train_mode():
    def second(model):
        weight = model.decoder.cells[0].weight
        [first] = torch.autograd.grad(model(*batch).square().sum(), weight, create_graph=True)
        weight.grad = None
        first.square().sum().backward()
        return weight.grad

    model, batch = decoder_and_batch(layers=1)
    assert second(model.eval()).any()
    with pytest.raises(RuntimeError, match="differentiate twice"):
        second(model.train())
    with torch.autocast("cpu"):
        model(*batch).sum().backward()
