import math
from pathlib import Path

import pytest
import torch
from reprotrain.recipes.transformer_lm import sampled_softmax
from reprotrain.recipes.transformer_lm.causal import CausalModel
from reprotrain.recipes.transformer_lm.config import TransformerConfig
from reprotrain.recipes.transformer_lm.data import Piece, batch_of
from reprotrain.recipes.transformer_lm.elmo import Elmo
from reprotrain.recipes.transformer_lm.stack import _rotated, angles
from test_layers import assert_alike
from tiny_recipes import tiny
from toys import result_of

import reprotrain
from reprotrain import ReprotrainError
from reprotrain.cli.compose import compose

SMALL = TransformerConfig(max_len=8, width=8, heads=2, layers=2, filters=(4, 4), dropout=0.0)


def trained(*settings, recipe="transformer_lm"):
    trainer = compose([*tiny(recipe), "run.dir=run", "trainer.max_steps=1", *settings]).trainer()
    return trainer, trainer.fit()["data"]["train"]


@pytest.fixture
def long_document():
    Path("long.txt").write_text("a b\n\n" + "a b " * 2579 + "\nb a\n")
    return ["data.train=long.txt", "data.valid=long.txt", "model.max_len=5000", "model.heads=1"]


@pytest.mark.parametrize(
    ("policy", "truncated", "tokens"), [("truncate", 1, 4999 + 6), ("window", 0, 5159 + 6)]
)
def test_5158_tokens_meet_5000_positions(long_document, policy, truncated, tokens, capsys):
    _, data = trained(*long_document, f"data.overflow={policy}")
    assert (data["truncated"], data["tokens_cut"], data["tokens"]) == (
        truncated,
        160 * truncated,
        tokens,
    )
    assert ("data.overflow=window would keep" in capsys.readouterr().err) == bool(truncated)
    assert (
        reprotrain.load("run", **{"generation.tokens": 2})
        .predict(["a b " * 2579])[0]
        .startswith("a b a")
    )


def test_overflow_error_names_file_and_line_before_the_first_step(long_document):
    with pytest.raises(ReprotrainError, match=r"long.txt, line 3, has 5,158 tokens"):
        trained(*long_document, "data.overflow=error")
    assert not Path("run").exists()


@pytest.mark.parametrize("max_len", [3, 4, 7, 24])
def test_windows_score_each_token_once(max_len):
    trainer, _ = trained(f"model.max_len={max_len}", "data.valid_share=0")
    data, words = trainer.train_data(), trainer._words
    expected = [
        token
        for line in Path("tales.txt").read_text().splitlines()
        for token in [*words.encode(line), 3]
    ]
    assert [token for n in range(len(data)) for token in data[n].ids[1:]] == expected
    assert data.lengths.max() <= max_len


def test_documents_are_lines_files_or_a_stream():
    Path("books/b").mkdir(parents=True)
    for name in ("books/a.txt", "books/b/c.txt", "books/.hidden"):
        Path(name).write_text("a b\nb a\n")
    for document, examples, tokens in (("auto", 2, 10), ("line", 4, 12), ("stream", 1, 11)):
        _, data = trained(
            "data.train=books",
            "data.valid_share=0",
            f"data.document={document}",
            f"run.dir={document}",
        )
        assert (data["examples"], data["tokens"]) == (examples, tokens)


@pytest.mark.parametrize("kind", [CausalModel, Elmo])
def test_the_model_refuses_a_longer_tensor(kind):
    with pytest.raises(ReprotrainError, match=r"9 tokens, and model\.max_len is 8"):
        kind(9, SMALL).losses(batch_of([Piece([4] * 9, "a" * 9)]))


def test_neither_direction_sees_its_target():
    torch.manual_seed(0)
    model = Elmo(9, SMALL).eval()
    before, after = (
        model(batch_of([Piece([4] * 5, text), Piece([4] * 7, "abcdeXa")]))
        for text in ("abcde", "abXde")
    )
    moved = [
        (a[0, :5] - b[0, :5]).abs().amax(1).gt(1e-5).tolist()
        for a, b in zip(before, after, strict=True)
    ]
    assert moved == [[False, False, True, True, True], [True, True, True, False, False]]
    batch = batch_of([Piece([4, 5, 6], "abc")])
    rightward, leftward = (model.softmax(side[0]).log_softmax(1) for side in model(batch))
    expected = {
        "forward": -rightward[[0, 1], [5, 6]].mean(),
        "backward": -leftward[[1, 2], [4, 5]].mean(),
    }
    torch.testing.assert_close(model.losses(batch), expected)


def test_the_cache_and_padding_change_no_logit():
    torch.manual_seed(0)
    model, ids, cache = CausalModel(9, SMALL), [4, 8, 5, 6, 7], {}
    logits = model(torch.tensor([ids]))[0]
    stepwise = [
        model.next_logits(batch_of([Piece(part, ())]), cache)
        for part in (ids[:3], ids[3:4], ids[4:])
    ]
    torch.testing.assert_close(torch.stack(stepwise), logits[2:])
    nll = -logits.log_softmax(1)[range(4), ids[1:]]
    loss = model.losses(batch_of([Piece(ids, ()), Piece(ids[:2], ())]))["forward"]
    torch.testing.assert_close(loss, (nll.sum() + nll[0]) / 5)


def test_rotary_positions_are_the_plain_rotation():
    x, angle = torch.randn(1, 3, 1, 4, requires_grad=True), angles(3, 4).float()[:, None]
    even, odd = x[..., ::2], x[..., 1::2]
    plain = torch.stack(
        [even * angle.cos() - odd * angle.sin(), even * angle.sin() + odd * angle.cos()], -1
    )
    assert_alike(_rotated(x, torch.complex(angle.cos(), angle.sin())), plain.flatten(-2), [x])


def test_the_sampled_softmax_estimates_the_full_one():
    torch.manual_seed(0)
    ids, tries = sampled_softmax.log_uniform_sample(1000, 200)
    assert len(set(ids.tolist())) == 200
    assert sampled_softmax.log_expected_count(
        torch.arange(1000), 1000, tries
    ).exp().sum() == pytest.approx(200, rel=0.15)
    targets, zeros = torch.zeros(4, dtype=torch.int64), torch.zeros(1000, 2)
    losses = [
        sampled_softmax.sampled_softmax_loss(zeros[:4], zeros, zeros[:, 0], targets, 200)
        for _ in range(30)
    ]
    assert torch.stack(losses).mean() == pytest.approx(math.log(1000), abs=0.1)


def test_elmo_has_its_published_shape_and_reads_a_vocabulary_file():
    config = compose(["+recipe=transformer_lm", "model=elmo"]).config
    with torch.device("meta"):
        model = Elmo(100, config.model)
    assert model.encoder.embedding.weight.shape == (
        262,
        16,
    ) and model.encoder.projection.weight.shape == (512, 2048)
    assert (config.schedule.name, config.schedule.warmup_steps, config.model.samples) == (
        "noam",
        6000,
        8192,
    )
    Path("tokens.txt").write_text("</S>\n<S>\n@@UNKNOWN@@\nthe\nis\n")
    trainer, _ = trained("vocabulary.file=tokens.txt", "model.samples=8192", recipe="elmo")
    assert trainer.assets["vocabulary"]["tokens"] == ["the", "is"] and result_of("run")["step"] == 1


def test_a_seed_repeats_a_sample_past_max_len():
    trained("generation.tokens=60", "data.document=stream")
    first, again, other = (
        reprotrain.load("run", seed=seed).predict(["the", "the"]) for seed in (1, 1, 2)
    )
    assert first == again != other and first[0] != first[1] and len(first[0].split()) > 24


def test_a_single_document_trains_without_validation(capsys):
    Path("one.txt").write_text("a b a b")
    assert trained("data.train=one.txt")[1]["examples"] == 1
    assert "no validation" in capsys.readouterr().err and not result_of("run")["metrics"]["valid"]
