"""With `model=pretrained`, `transformers` is the oracle: for a step, `predict` and the export."""

import json
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers
from transformers import AutoConfig, AutoTokenizer, pipeline

import reprotrain
from reprotrain import ReprotrainError
from reprotrain.cli.compose import compose

WORDS = "<unk> <s> </s> <pad> <user> <assistant> a b c d e f".split()
TEXTS = ["a b c d e", "f", "c c a"]
USUAL = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
USUAL |= {"num_hidden_layers": 2, "max_position_embeddings": 34}
DECODER = USUAL | {"num_key_value_heads": 2, "head_dim": 8}
EXPERTS = {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 0.5}
GPT2 = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 32}
XLNET = {"d_model": 16, "d_inner": 16, "n_layer": 1, "n_head": 2, "d_head": 8}
# Each has its recipe, its sizes, the special tokens around a text, and the side that it pads on.
MODELS = {
    "gpt2": ("transformer_lm", GPT2, "$A", "left"),
    "llama": ("transformer_lm", DECODER, "<s> $A", "left"),
    "qwen2": ("transformer_lm", DECODER, "$A", "right"),
    "qwen3": ("transformer_lm", DECODER | {"tie_word_embeddings": True}, "$A", "right"),
    "mixtral": ("transformer_lm", DECODER | EXPERTS, "<s> $A", "left"),
    "rwkv": ("transformer_lm", {"hidden_size": 16, "num_hidden_layers": 2}, "$A", "left"),
    "gemma2": ("transformer_lm", DECODER, "<s> $A", "left"),
    "bert": ("textcat", USUAL, "<s> $A </s>", "right"),
    "xlnet": ("textcat", XLNET, "$A </s> <s>", "left"),
    "mistral": ("textcat", DECODER, "<s> $A", "left"),
    "camembert": ("textcat", USUAL, "<s> $A </s>", "left"),
    "roberta": ("tagger", USUAL, "<s> $A </s>", "right"),
    "xlnet tagger": ("tagger", XLNET, "$A </s> <s>", "left"),
}
PLAIN_STEP = """
    model=pretrained model.name=base data.valid_share=0 data.min_batches=1 run.dir=run run.procs=1
    run.device=cpu trainer.epochs=1 trainer.shards=1 trainer.clip_norm=null optimizer.name=sgd
    optimizer.lr=1 model.head_rate=1 schedule.name=constant schedule.warmup_steps=0
""".split()
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}> {{ m.content }} </s> {% endfor %}"
    "{% if add_generation_prompt %}<assistant> {% endif %}"
)


def save_base(name, template=None, head=None, **more):
    recipe, sizes, single, side = MODELS[name]
    ids = {word: number for number, word in enumerate(WORDS)}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(ids, unk_token="<unk>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    core.post_processor = tokenizers.processors.TemplateProcessing(
        single, f"{single} $B:1", [("<s>", 1), ("</s>", 2)]
    )
    marks = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, padding_side=side, chat_template=template, **marks
    )
    numbers = {"vocab_size": len(WORDS), "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 3}
    config = AutoConfig.for_model(name.split()[0], initializer_range=0.3, **numbers | sizes | more)
    config.update({k: 0.0 for k, v in config.to_dict().items() if "drop" in k and v})
    torch.manual_seed(0)
    kind = {"transformer_lm": "CausalLM", "textcat": "SequenceClassification"}.get(recipe)
    maker = getattr(transformers, f"AutoModelFor{head or kind or 'TokenClassification'}")
    maker.from_config(config).save_pretrained("base")
    tokenizer.save_pretrained("base")
    return maker.from_pretrained("base"), tokenizer


def fit(recipe, name, content, *settings):
    Path(name).write_text(content)
    compose([f"+recipe={recipe}", *PLAIN_STEP, f"data.train={name}", *settings]).trainer().fit()
    return reprotrain.load("run")


def assert_one_step(model, loss, trained):
    """At a rate of 1, a step of SGD is the gradient."""
    loss.backward()
    torch.optim.SGD(model.parameters(), 1).step()
    torch.testing.assert_close(trained.model.state_dict(), model.state_dict(), atol=1e-4, rtol=1e-4)


def exported(task, **options):
    folder = str(reprotrain.export("run", "hf", format="huggingface"))
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    assert tokenizer.padding_side == AutoTokenizer.from_pretrained("base").padding_side
    return pipeline(task, folder, tokenizer=tokenizer, **options)


def named(recipe):
    return [name for name, (own, *_) in MODELS.items() if own == recipe]


@pytest.fixture(autouse=True)
def own_tokenizers(monkeypatch):
    """For some architectures `AutoTokenizer` would take our words for their own kind of pieces."""
    load = transformers.PreTrainedTokenizerFast.from_pretrained
    monkeypatch.setattr(AutoTokenizer, "from_pretrained", load)


@pytest.mark.parametrize("name", named("transformer_lm"))
def test_a_language_model(name):
    model, tokenizer = save_base(name)
    greedy = "generation.temperature=0", "generation.tokens=6"
    trained = fit("transformer_lm", "a.txt", "\n".join(TEXTS), *greedy)
    whole = [f"<s> {text} </s>" for text in TEXTS]
    options = {"padding": True, "padding_side": "right", "add_special_tokens": False}
    inputs = tokenizer(whole, return_tensors="pt", **options)
    labels = inputs.input_ids.masked_fill(inputs.attention_mask == 0, -100)
    assert_one_step(model, model(**inputs, labels=labels, use_cache=False).loss, trained)
    theirs = exported("text-generation")
    model.config.output_router_logits = theirs.model.config.output_router_logits = False
    for prompt in "a b", "f":
        ids = tokenizer(f"<s> {prompt}", add_special_tokens=False, return_tensors="pt")
        [wanted] = model.generate(**ids, max_new_tokens=6, do_sample=False).tolist()
        [ours] = trained.predict([prompt])
        assert f"<s> {ours}" == tokenizer.decode(wanted).removesuffix(" </s>")
        [found] = theirs(prompt, max_new_tokens=6, do_sample=False, return_tensors=True)
        assert found["generated_token_ids"] == wanted


@pytest.mark.parametrize("name", named("textcat"))
@pytest.mark.parametrize("second", [None, "b a"])
def test_a_classifier(name, second):
    model, tokenizer = save_base(name, id2label={0: "yes", 1: "no"})
    lines = (f"{text},{second},{x}" for text, x in zip(TEXTS, ["no", "yes", "no"], strict=True))
    settings = ["model.label_smoothing=0", *["data.text_pair=more"] * bool(second)]
    trained = fit("textcat", "a.csv", "\n".join(["text,more,label", *lines]), *settings)
    inputs = tokenizer(TEXTS, second and [second] * 3, padding=True, return_tensors="pt")
    assert_one_step(model, model(**inputs, labels=torch.tensor([1, 0, 1])).loss, trained)
    theirs = exported("text-classification", top_k=None)
    for text in TEXTS:
        [ours] = trained.predict([(text, second) if second else text])
        [found] = theirs([{"text": text, "text_pair": second}])
        assert ours["scores"] == pytest.approx({x["label"]: x["score"] for x in found}, abs=1e-5)


@pytest.mark.parametrize("name", named("tagger"))
def test_a_tagger(name):
    model, tokenizer = save_base(name, id2label={0: "O", 1: "B-X"})
    tag = {word: "B-X" if word in "ac" else "O" for word in WORDS}
    lines = "\n".join("".join(f"{word} {tag[word]}\n" for word in text.split()) for text in TEXTS)
    trained = fit("tagger", "a.conll", lines)
    inputs = tokenizer(TEXTS, padding=True, return_tensors="pt")
    labels = torch.tensor([-100] * 6 + [1, 0, 1, 0, 0, 0])[inputs.input_ids]
    assert_one_step(model, model(**inputs, labels=labels).loss, trained)
    theirs = exported("token-classification", ignore_labels=[])
    for text, ours in zip(TEXTS, trained.predict(TEXTS), strict=True):
        assert ours["tags"] == [each["entity"] for each in theirs(text)]


def chat(*contents):
    roles = ["user", "assistant"] * 2
    return [{"role": role, "content": text} for role, text in zip(roles, contents, strict=False)]


CHATS = [chat("a b", "c", "d", "e f"), chat("f", "a a b")]
SHARED = {"user": "human", "assistant": "gpt"}


@pytest.mark.parametrize(
    ("records", "chats"),
    [
        ([{"messages": each} for each in CHATS], CHATS),
        (
            [
                {"conversations": [{"from": SHARED[m["role"]], "value": m["content"]} for m in c]}
                for c in CHATS
            ],
            CHATS,
        ),
        ([{"instruction": "a", "input": "b", "output": "c d"}], [chat("a b", "c d")]),
        ([{"prompt": CHATS[0][:3], "completion": CHATS[0][3:]}], CHATS[:1]),
    ],
    ids=["messages", "ShareGPT", "instructions", "completions"],
)
def test_chats_train_on_their_answers_only(records, chats):
    """The oracle is the library's own mask, from a template that marks the answers."""
    model, tokenizer = save_base("llama", TEMPLATE)
    trained = fit("transformer_lm", "a.json", json.dumps(records), "generation.temperature=0")
    marking = TEMPLATE.replace(
        "{{ m.content }} </s>",
        "{% if m.role == 'user' %}{{ m.content }} </s>{% else %}"
        "{% generation %}{{ m.content }} </s>{% endgeneration %}{% endif %}",
    )
    tokenizer.padding_side = "right"
    inputs = tokenizer.apply_chat_template(
        chats,
        None,
        None,
        marking,
        padding=True,
        return_tensors="pt",
        return_assistant_tokens_mask=True,
    )
    labels = inputs.input_ids.masked_fill(inputs.pop("assistant_masks") == 0, -100)
    assert_one_step(model, model(**inputs, labels=labels).loss, trained)
    asked = tokenizer.apply_chat_template(
        chat("a b"), add_generation_prompt=True, return_tensors="pt"
    )
    [wanted] = model.generate(**asked, max_new_tokens=4, do_sample=False)
    answer = tokenizer.decode(wanted[asked.input_ids.shape[1] :]).removesuffix("</s>").strip()
    short = reprotrain.load("run", generation={"tokens": 4})
    assert short.predict(["a b", chat("a b")]) == [answer] * 2
    assert [each["row"] for each in short.predict_file("a.json")] == [1, 2][: len(records)]


def test_a_template_that_rewrites_earlier_turns_gives_each_answer_as_it_is_generated():
    thinking = "{% if loop.last and m.role == 'assistant' %}f {% endif %}{{ m.content }}"
    save_base("llama", TEMPLATE.replace("{{ m.content }}", thinking))
    trainer = fit("transformer_lm", "a.json", json.dumps([{"messages": CHATS[0]}])).trainer
    data = trainer.train_data()
    assert [data.show(data[n]).partition(" -> ")[2] for n in (0, 1)] == ["f e f </s>", "f c </s>"]


@pytest.mark.parametrize(
    ("record", "wanted"),
    [
        (
            {"instruction": "a", "question": "b", "context": "c", "answer": "d"},
            "a c b </s> <assistant> -> d </s>",
        ),
        ({"prompt": "f", "messages": chat("a", "b")}, "<user> a </s> <assistant> -> b </s>"),
        (
            {
                "messages": [
                    *chat("a"),
                    {"role": "assistant", "content": "b", "weight": 0},
                    *chat("c", "d"),
                ]
            },
            "-> d </s>",
        ),
    ],
)
def test_each_part_of_a_record_is_read_once_however_late_it_first_comes(record, wanted):
    save_base("llama", TEMPLATE)
    content = json.dumps([*[{"prompt": "e", "output": "e"}] * 200, record])
    data = fit("transformer_lm", "a.json", content, "trainer.max_steps=1").trainer.train_data()
    assert data.show(data[200]).endswith(wanted)


@pytest.mark.parametrize(
    "message",
    [
        {"role": "user", "text": "a"},
        {"role": "robot", "content": "a"},
        {"role": "assistant", "content": None, "tool_calls": [1]},
    ],
)
def test_a_message_that_cannot_be_learned_is_refused_with_its_line(message):
    save_base("llama", TEMPLATE)
    with pytest.raises(ReprotrainError, match=r"line 1: (A chat is|Chats with tools)"):
        fit("transformer_lm", "a.json", json.dumps([{"messages": [message, *CHATS[1]]}]))


def test_generation_stops_at_the_token_with_which_the_template_ends_an_answer():
    save_base("llama", TEMPLATE.replace("</s>", "<pad>"))
    trained = fit("transformer_lm", "a.json", json.dumps([{"messages": CHATS[1]}]))
    assert trained.model.generation_config.eos_token_id == [2, 3]


def test_chats_need_a_template():
    save_base("llama")
    with pytest.raises(ReprotrainError, match="no chat template"):
        fit("transformer_lm", "a.json", json.dumps([{"messages": CHATS[0]}]))


def test_a_model_that_sees_ahead_is_no_language_model():
    save_base("xlnet", head="CausalLM")
    with pytest.raises(ReprotrainError, match="needs a causal model"):
        fit("transformer_lm", "a.txt", "a b")


@pytest.mark.parametrize(
    ("labels", "rows", "is_kept"),
    [
        ("NO Yes", ["Yes", "NO"], True),
        ("1 0", ["0", "1"], True),
        ("up down", ["down", "up"], False),
    ],
)
def test_a_trained_heads_rows_keep_their_labels_or_start_afresh(labels, rows, is_kept):
    model, _ = save_base("bert", id2label={0: "yes", 1: "no"})
    content = "\n".join(["text,label", *(f"a b,{label}" for label in labels.split())])
    trained = fit("textcat", "a.csv", content, "optimizer.lr=0")
    assert trained.trainer.assets["labels"] == rows
    assert torch.equal(trained.model.classifier.weight, model.classifier.weight) == is_kept


def test_adapters_leave_no_new_layer_at_its_random_values():
    save_base("bert", head="MaskedLM")
    trained = fit("textcat", "a.csv", "text,label\na,x\nb,y", "model.lora_rank=2")
    assert any("pooler" in k and p.requires_grad for k, p in trained.model.named_parameters())


def edit_config(**changes):
    path = Path("base/config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_two_matrices_that_the_config_calls_tied_stay_two():
    model, _ = save_base("llama")
    edit_config(tie_word_embeddings=True)
    trained = fit("transformer_lm", "a.txt", "a b", "optimizer.lr=0")
    torch.testing.assert_close(trained.model.state_dict(), model.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda: edit_config(quantization_config={"quant_method": "gptq"}), "is quantized"),
        (lambda: Path("base/adapter_config.json").write_text("{}"), "has adapters"),
        (lambda: edit_config(num_hidden_layers=3), "do not fit its config"),
    ],
)
def test_a_folder_that_cannot_be_trained_is_refused(change, cause):
    save_base("llama")
    change()
    with pytest.raises(ReprotrainError, match=cause):
        fit("transformer_lm", "a.txt", "a b")
