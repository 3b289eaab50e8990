import itertools
from pathlib import Path

import pytest
import torch
from reprotrain.recipes.nmt_brnn import trainer as translator
from reprotrain.recipes.nmt_brnn.config import BrnnConfig, SearchConfig
from reprotrain.recipes.nmt_brnn.data import find, pairs
from reprotrain.recipes.nmt_brnn.model import Brnn
from reprotrain.recipes.nmt_brnn.search import beam_search
from reprotrain.recipes.text.config import VocabularyConfig
from reprotrain.recipes.text.vocabulary import END, START, Vocabulary, empty_vocabulary, extended
from safetensors.torch import load_file
from test_layers import plain_decoder
from tiny_recipes import tiny
from toys import result_of

import reprotrain
from reprotrain import ReprotrainError
from reprotrain.cli.compose import compose


def test_the_original_model_has_its_published_size():
    with torch.device("meta"):
        model = Brnn(10_841, 18_563, compose(["+experiment=opennmt_multi30k"]).config.model)
    sizes = [
        sum(p.numel() for p in part.parameters()) for part in (model.encoder, model.decoder, model)
    ]
    assert sizes == [8_428_500, 24_339_563, 32_768_063]


@torch.no_grad()
def test_a_beam_of_one_is_greedy_and_scores_are_log_probabilities():
    torch.manual_seed(0)
    model = Brnn(9, 9, BrnnConfig(width=8, init_range=1.5)).eval()
    source, lengths = torch.randint(4, 9, (6, 4)), torch.tensor([4, 1, 3, 2, 4, 4])
    for beam in (1, 4):
        found = beam_search(model, source, lengths, SearchConfig(beam, 0.0, 0.0, 4, False), 200)
        for row, best in enumerate(found):
            outputs = plain_decoder(
                model, source[row, : lengths[row]], torch.tensor([START, *best.tokens])
            )
            logp = model.decoder.generator(torch.stack(list(outputs))).log_softmax(1)
            assert best.score == pytest.approx(
                logp[range(len(logp)), [*best.tokens, END]].sum().item(), abs=1e-4
            )
            assert beam > 1 or best.tokens == (END + logp[:-1, END:].argmax(1)).tolist()


def test_it_learns_to_reorder():
    words = ["red", "green", "blue", "black", "white"]
    pairs = [
        f"{' '.join(p)}\t{' '.join(p[::-1]).upper()}" for p in itertools.permutations(words, 4)
    ]
    Path("a.tsv").write_text("\n".join(["source\ttarget", *pairs]))
    settings = (
        "model.width=32 model.layers=1 model.dropout=0 model.embedding_dropout=0 optimizer.lr=0.02 "
        "model.init_range=0.3 model.tie_embeddings=false trainer.epochs=1 trainer.shards=1 "
        "trainer.steps_per_epoch=160 schedule.warmup_steps=5 trainer.batch_size=32"
    )
    result = (
        compose(["+recipe=nmt_brnn", "data.train=a.tsv", "run.dir=run", *settings.split()])
        .trainer()
        .fit()
    )
    assert result["metrics"]["valid"]["bleu"] > 80
    assert reprotrain.load("run").predict(["red green blue black"]) == ["BLACK BLUE GREEN RED"]


def pairs_of(english, german):
    Path("a.en").write_bytes(english.encode())
    Path("a.de").write_bytes(german.encode())
    config = compose(
        [
            "+recipe=nmt_brnn",
            "data.train=a",
            "data.source=en",
            "data.target=de",
            "data.valid_share=0",
        ]
    ).config
    return list(pairs(find(config.data, "train", "main"), {}))


def test_parallel_files_stay_aligned():
    found = pairs_of("a\u2028b\nc\x85d\n\ne\rf\n", "A\r\nC\r\nlost\r\nE")
    assert found == [(1, "a b", "A"), (2, "c d", "C"), (4, "e f", "E")]
    with pytest.raises(ReprotrainError, match=r"has 3 lines, but .* has 2"):
        pairs_of("a\nb\nc\n", "A\nB\n")


@pytest.mark.parametrize("tokens", ["characters", "spaces", "words", "subwords"])
def test_text_comes_back_readable_and_marks_stay_text(tokens):
    text, config = (
        'He said: "don\'t <pad> (3.5%) </s>", über-all.',
        VocabularyConfig(tokens, size=60),
    )
    words = Vocabulary(extended(empty_vocabulary(config), lambda: [text], config))
    assert words.decode(words.encode(text)) == text and min(words.encode(text)) > END


def test_a_long_pair_is_cut_and_counted_or_refused():
    command = [*tiny("nmt_brnn"), "model.max_len=9", "trainer.max_steps=1"]
    result = compose([*command, "data.overflow=truncate"]).trainer().fit()
    assert result["data"]["train"]["truncated"] > 0
    with pytest.raises(ReprotrainError, match=r"pairs.tsv, line \d+, has \d+ tokens"):
        compose([*command, "data.overflow=error"]).trainer().fit()


def test_predict_computes_in_the_runs_precision():
    compose([*tiny("nmt_brnn"), "trainer.precision=bf16", "run.dir=run"]).trainer().fit()
    trained, seen = reprotrain.load("run"), set()
    trained.model.decoder.word_gates.register_forward_hook(lambda *call: seen.add(call[2].dtype))
    trained.predict(["The king sees the otter."])
    assert seen == {torch.bfloat16}


@pytest.mark.parametrize(
    ("settings", "scored"),
    [("data.valid_share=0.5", 7), ("data.valid_share=0.5 data.max_held_out=null", 20), ("", 40)],
)
def test_only_a_held_out_share_is_thinned_for_validation(settings, scored, monkeypatch):
    translated, eval_step = set(), translator.Translator.eval_step

    def counting(self, model, batch):
        translated.update(batch.texts)
        return eval_step(self, model, batch)

    monkeypatch.setattr(translator.Translator, "eval_step", counting)
    command = [*tiny("nmt_brnn"), "data.max_held_out=8", "trainer.epochs=1"]
    command += (settings or "data.valid=pairs.tsv").split()
    compose(command).trainer().fit()
    assert len(translated) == scored


def test_a_subclass_may_bring_a_model_of_its_own():
    class Wrapper(torch.nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner, self.decoder = inner, inner.decoder

        def encode(self, *source):
            return self.inner.encode(*source)

        def forward(self, *batch):
            return self.inner(*batch)

    class Wrapped(translator.Translator):
        name = "wrapped"

        def build_model(self):
            return Wrapper(super().build_model())

    plain = compose(tiny("nmt_brnn")).trainer()
    assert Wrapped(plain.config).fit()["metrics"] == plain.fit()["metrics"]


@pytest.mark.parametrize(
    ("setting", "is_averaged"),
    [
        ("seed=0", True),
        ("trainer.ema_decay=null", False),
        ("trainer.ema_decay=0", False),
        ("model.sparse_embeddings=true", True),
    ],
)
def test_averaged_weights_are_the_default(setting, is_averaged):
    [*_, last] = compose([*tiny("nmt_brnn"), "trainer.steps_per_epoch=7", setting]).trainer()
    raw = load_file(last.checkpoint / "model.safetensors")["decoder.generator.bias"]
    assert torch.equal(last.model().decoder.generator.bias, raw) != is_averaged


def test_a_fork_that_loses_the_default_average_forgets_its_scores():
    compose(
        [
            *tiny("nmt_brnn"),
            "run.dir=run",
            "validation.metric=loss",
            "validation.mode=max",
            "trainer.epochs=3",
        ]
    ).trainer().fit()
    assert result_of("run")["best"]["step"] == 3
    assert reprotrain.fork("run", 3, ema_decay=None)["best"]["step"] > 3
