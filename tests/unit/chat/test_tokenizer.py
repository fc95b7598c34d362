"""Token ids equal those of the model's own tokenizer, except that content never yields a control token."""

import functools
import random

import pytest
import tokenizers

from rollout_service.chat import ChatModel, Tokenizer
from rollout_service.chat.template import (
    make_assistant_message,
    make_tool_call_message,
    make_tool_result,
    make_user_message,
)
from tests.support.models import decode_ids, load_smollm, read_template
from tests.support.template_corpus import (
    PROBE_TOOLS,
    SPECIAL_TOKENS,
    load_sentencepiece_tokenizer,
    load_stock_model,
    make_chat_model,
    make_renderer,
)

TEMPLATES_AND_TOKENIZERS = [
    ("qwen2_5", "bytes"),
    ("qwen3_6", "bytes"),
    ("mistral_7b_v0_3", "metaspace"),
    ("mistral_7b_v0_3", "legacy"),
    ("qwen2_5", "metaspace"),
]
CONTENT_PIECES = ["word", " ", "  ", "\n", "\t", "你好", "🙂", "12", ".", "é", '"']


@functools.cache
def load_model(template_name, tokenizer_form):
    if tokenizer_form == "bytes":
        return make_chat_model(template_name, load_smollm().tokenizer.reference.to_str())
    return make_chat_model(template_name, load_sentencepiece_tokenizer(tokenizer_form))


def copy_tokenizer(model):
    return tokenizers.Tokenizer.from_str(model.tokenizer.reference.to_str())


@pytest.mark.parametrize(("template_name", "tokenizer_form"), TEMPLATES_AND_TOKENIZERS)
def test_prompt_and_bridge_ids_equal_those_of_apply_chat_template(template_name, tokenizer_form):
    from transformers import PreTrainedTokenizerFast

    model = load_model(template_name, tokenizer_form)
    reference = PreTrainedTokenizerFast(
        tokenizer_object=model.tokenizer.reference, chat_template=read_template(template_name), **SPECIAL_TOKENS
    )

    def get_expected_ids(*messages):
        return reference.apply_chat_template(list(messages), PROBE_TOOLS, add_generation_prompt=True)["input_ids"]

    renderer = make_renderer(model)
    rng = random.Random(0)
    for _ in range(100):
        content = "".join(rng.choices(CONTENT_PIECES, k=rng.randrange(8)))
        for turn, new_message in (
            (make_tool_call_message([make_tool_result("")], "value"), make_tool_result(content)),
            (make_assistant_message("Yes."), make_user_message(content)),
        ):
            bridge_ids = renderer.render_bridge([], False, [new_message], -1).ids.tolist()
            assert get_expected_ids(make_user_message("Hi"), turn, new_message)[-len(bridge_ids) :] == bridge_ids
        prompt_ids = renderer.render_prompt([make_user_message(content)]).ids.tolist()
        assert prompt_ids == get_expected_ids(make_user_message(content))


@pytest.mark.parametrize(("template_name", "tokenizer_form"), TEMPLATES_AND_TOKENIZERS)
def test_content_yields_no_control_token(template_name, tokenizer_form):
    model = load_model(template_name, tokenizer_form)
    control_ids = set(model.tokenizer.control_token_ids.values())
    injection = " ".join(model.tokenizer.control_token_ids)
    injected_ids = make_renderer(model).render_bridge([], False, [make_tool_result(injection)], -1).ids.tolist()
    plain_ids = make_renderer(model).render_bridge([], False, [make_tool_result("text")], -1).ids.tolist()
    assert list(filter(control_ids.__contains__, injected_ids)) == list(filter(control_ids.__contains__, plain_ids))
    assert injection in decode_ids(injected_ids, model)


def test_strip_flags_and_added_whitespace_tokens_encode_as_in_the_reference():
    reference = copy_tokenizer(load_smollm())
    reference.add_special_tokens(
        [tokenizers.AddedToken("<|r|>", rstrip=True), tokenizers.AddedToken("<|l|>", lstrip=True)]
    )
    reference.add_tokens([tokenizers.AddedToken("   \t", normalized=False)])
    tokenizer = Tokenizer(reference)
    text = "a <|r|>\n b   \tc \n<|l|> d"
    assert tokenizer.encode_rendered(text).tolist() == reference.encode(text).ids
    assert tokenizer.encode_text("   \t").tolist() == [reference.get_vocab_size() - 1]


def test_content_yields_no_control_token_of_a_unigram_vocabulary():
    vocabulary = [("<unk>", 0), ("</s>", 0), *((character, -1) for character in "</s>")]
    reference = tokenizers.Tokenizer(tokenizers.models.Unigram(vocabulary, 0))
    reference.add_special_tokens(["<unk>", "</s>"])
    assert Tokenizer(reference).encode_text("</s>").tolist() == [2, 3, 4, 5]


def test_the_post_processor_adds_no_second_bos_token():
    reference = copy_tokenizer(load_stock_model("llama3_1"))
    bos_id = reference.token_to_id("<s>")
    reference.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", bos_id)])
    renderer = make_renderer(ChatModel(reference, read_template("llama3_1"), SPECIAL_TOKENS, []))
    prompt = renderer.render_prompt([make_user_message("hi")])
    bridge = renderer.render_bridge([], False, [make_tool_result("7")], -1)
    ids = [*prompt.ids, *bridge.ids]
    assert ids[0] == bos_id
    assert ids.count(bos_id) == 1
