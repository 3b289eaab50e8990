"""`model=pretrained`: a fine-tuned causal language model."""

import copy
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Categorical

from reprotrain import ReprotrainError, order

from ..pretrained.hub import library
from ..pretrained.tokens import Inputs, Tokens
from ..pretrained.trainer import FineTuning
from ..text import objects, overflow
from ..text.batching import padded
from ..text.derived import from_assets
from ..text.inputs import Input, placed
from ..text.output import note_synthetic
from ..text.rows import Lines
from ..text.sources import unless_empty
from ..text.tables import is_table
from ..text.vocabulary import SPECIALS, START, Vocabulary
from .chats import (
    NO_TARGET,
    Chats,
    Messages,
    Targets,
    chats_in,
    closing_token,
    holds_chats,
    messages_of,
    rendered,
    shown,
)
from .config import PretrainedLanguageModelConfig, TransformerConfig
from .corpus import find
from .data import Pieces
from .generation import numbered
from .trainer import LanguageModel

_TOKENIZER_SETTINGS = "model_max_length padding_side truncation_side chat_template".split()


class Batch(NamedTuple):
    inputs: Inputs  # with the labels
    targets: int


class ModelsWords(Vocabulary):
    """The model's tokens, numbered after our own special ones, as `Pieces` expects."""

    def __init__(self, tokens: Tokens, is_stream: bool) -> None:
        self.own, tokenizer = tokens, tokens.tokenizer
        if (end := tokenizer.eos_token_id) is None:
            raise ReprotrainError(
                "transformer_lm needs a causal model, such as distilbert/distilgpt2, and this "
                "one's tokenizer has no token to end a text."
            )
        start = next(n for n in (*tokens.before, tokenizer.bos_token_id, end) if n is not None)
        line_break = tokens.of("\n")[-1:] if is_stream else []
        self.models_ids = np.array(
            [end, end, start, *(line_break or [end]), *range(len(tokenizer))]
        )

    def __len__(self) -> int:
        return len(self.models_ids)

    @property
    def digest(self) -> str:
        return self.own.digest

    def split(self, text: str) -> Any:
        return self.own.of(text)

    def number(self, tokens: Iterable[Any]) -> list[int]:
        return [SPECIALS + token for token in tokens]

    def decode(self, ids: Iterable[int]) -> str:
        return str(self.own.tokenizer.decode(self.models_ids[list(ids)].tolist()))


class PretrainedLanguageModel(FineTuning, LanguageModel):
    config: PretrainedLanguageModelConfig  # type: ignore[assignment]

    def prepare(self) -> Mapping[str, Any]:
        note_synthetic(self.config.data, "tinyshakespeare")
        corpora = (find(self.config.data, "train", task) for task in self.config.trainer.tasks)
        is_chat = any(
            corpus and holds_chats(corpus.files[0], corpus.settings) for corpus in corpora
        )
        return self._base_assets("CAUSAL_LM") | ({"chat": True} if is_chat else {})

    @from_assets
    def _words(self) -> ModelsWords:
        return ModelsWords(self._base.tokens, self.config.data.document == "stream")

    @property
    def tokenizer(self) -> Any:
        """For an export, which begins a text as training did."""
        tokens = self._base.tokens
        if tokens.before or self.assets.get("chat") or self.config.data.document == "stream":
            return tokens.tokenizer
        own, transformers = copy.deepcopy(tokens.tokenizer), library("transformers")
        own.bos_token = own.bos_token or own.eos_token
        own.add_bos_token = True
        with tempfile.TemporaryDirectory() as folder:
            own.save_pretrained(folder)
            if type(own).from_pretrained(folder)("a").input_ids == own("a").input_ids:
                return own
        # Its class forgets that as it loads, and the general one does not.
        kept = {name: getattr(own, name) for name in _TOKENIZER_SETTINGS} | own.special_tokens_map
        return transformers.PreTrainedTokenizerFast(tokenizer_object=own.backend_tokenizer, **kept)

    def build_model(self) -> Any:
        """It stops at the base's end tokens, and at those with which training ends a text."""
        model: Any = self._build("CAUSAL_LM")
        own, tokens = np.atleast_1d(model.generation_config.eos_token_id), self._base.tokens
        closing = closing_token(tokens) if self.assets.get("chat") else []
        ends = dict.fromkeys([*own.tolist(), tokens.tokenizer.eos_token_id, *closing])
        model.generation_config.eos_token_id = [end for end in ends if end is not None]
        return model

    def eval_data(self, split: str) -> Any:
        corpus, tokens = find(self.config.data, split, self.task), self._base.tokens
        if corpus and self.assets.get("chat") and holds_chats(corpus.files[0], corpus.settings):
            return unless_empty(lambda: Chats(corpus, tokens))
        sizes = TransformerConfig(max_len=tokens.max_len)
        return unless_empty(lambda: Pieces(corpus, self._words, sizes)) if corpus else None

    def collate(self, examples: list[Any]) -> Any:
        """Padding goes on the right, where no causal model sees it, with a mask or without."""
        rows = [
            each if isinstance(each, Targets) else Targets(*[self._words.models_ids[each.ids]] * 2)
            for each in examples
        ]
        inputs = self._base.tokens.inputs([[row.ids] for row in rows], side="right")
        labels = padded([row.labels for row in rows])[0]
        labels = labels.masked_fill(inputs["attention_mask"] == 0, NO_TARGET)
        return Batch(inputs | {"labels": labels}, int((labels[:, 1:] != NO_TARGET).sum()))

    def loss(self, model: Any, batch: Any) -> Tensor:
        """The model's own, with any term that it adds, such as its experts' balance."""
        loss: Tensor = self._outputs(model, batch.inputs).loss
        return loss

    def distribution(self, model: Any, batch: Any) -> Categorical | None:
        if self.config.trainer.ewc_fisher != "model":
            return None
        is_target = batch.inputs["labels"][:, 1:] != NO_TARGET
        return Categorical(logits=self._forward(model, batch.inputs)[:, :-1][is_target][None])

    def _shown(self, piece: Any) -> str:
        is_chat = isinstance(piece, Targets)
        return shown(self._base.tokens, piece) if is_chat else super()._shown(piece)

    def read_inputs(self, path: Path) -> Iterable[Any]:
        if not self.assets.get("chat"):
            return super().read_inputs(path)
        data = self.config.data
        lines = Lines(path, data.encoding, data.sheet)
        if not (is_table(path) or objects.holds_them(lines)):
            return numbered(lines)
        chats = enumerate(chats_in(lines, data, {}), 1)
        return (Input("", row, chat.name, [chat.messages]) for row, chat in chats)

    def predict(self, model: Any, inputs: list[Any]) -> list[Any]:
        """Continue each text. After training on chats, answer it, or a list of messages."""
        tokens, is_chat = self._base.tokens, self.assets.get("chat")
        if is_chat:
            texts = [rendered(tokens, _awaiting_an_answer(each), True) for each in inputs]
            prompts = [tokens.of(text) for text in texts]
        else:
            texts, start = inputs, [int(self._words.models_ids[START])]
            is_stream = self.config.data.document == "stream"  # whose texts had no start
            first = [] if is_stream and not tokens.before else start
            prompts = [[*first, *tokens.of(text)] or start for text in texts]
        overflow.check_inputs([*map(len, prompts)], tokens.max_len, self.config.data.overflow, 1)
        outputs = []
        for given, prompt, ids in zip(inputs, numbered(texts), prompts, strict=True):
            [seed] = order.draws(1, "sample", self.config.seed, ascii(prompt), prompt.repeat)
            added, decode = self._generated(model, ids, int(seed)), tokens.tokenizer.decode
            # Decoded alone, a first piece would lose its space.
            text = decode([*ids, *added]).removeprefix(decode(ids))
            outputs.append(placed(given, text.strip() if is_chat else prompt + text))
        return outputs

    def _generated(self, model: Any, prompt: list[int], seed: int) -> list[int]:
        """The model sees the end of a text that is too long, and later its last half."""
        tokens, config = self._base.tokens, self.config.generation
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.default_generators[self.device.index].manual_seed(seed)
        options = {"temperature": config.temperature, "top_k": config.top_k or 0}
        options = options if config.temperature else {}
        if getattr(model.config, "output_router_logits", False):  # a loss, on which it can fail
            options["output_router_logits"] = False
        ends, added = model.generation_config.eos_token_id, list[int]()
        held = tokens.max_len - 1
        while len(added) < config.tokens:
            ids = torch.tensor([[*prompt, *added][-held:]], device=self.device)
            with self._base.explaining():
                [row] = model.generate(
                    input_ids=ids,
                    attention_mask=torch.ones_like(ids),
                    max_new_tokens=min(config.tokens - len(added), tokens.max_len - ids.shape[1]),
                    do_sample=config.temperature > 0,
                    pad_token_id=tokens.padding,
                    **options,
                )
            added += row[ids.shape[1] :].tolist()
            held = tokens.max_len // 2
            if added[-1] in ends:
                return added[:-1]
        return added


def _awaiting_an_answer(given: Any) -> Messages:
    [chat] = getattr(given, "more", ()) or [given]
    row = (
        chat
        if isinstance(chat, Mapping)
        else {"prompt": str(chat) if isinstance(chat, str) else chat}
    )
    messages = messages_of(row) or [{"role": "user", "content": ""}]
    return messages[:-1] if messages[-1]["role"] == "assistant" else messages
