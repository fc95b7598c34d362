"""The stock chat templates of the installed trl package, each with a small tokenizer that has its control tokens."""

import functools
import re
from datetime import UTC, datetime
from importlib.metadata import distribution
from pydoc_data.topics import topics

import sentencepiece
import tokenizers
from tokenizers import decoders, normalizers, pre_tokenizers
from transformers.tokenization_utils_base import generate_merges

from rollout_service.chat import ChatModel, PromptRenderer
from rollout_service.chat.template import (
    ChatTemplate,
    TemplateContext,
    make_assistant_message,
    make_probe_tool,
    make_tool_call_message,
    make_tool_result,
    make_user_message,
)
from rollout_service.errors import EpisodeError
from tests.support.models import TEMPLATES, read_template

TEMPLATE_NAMES = sorted(path.stem for path in TEMPLATES.glob("*.jinja") if "training" not in path.stem)
SPECIAL_TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
PROBE_TOOLS = [make_probe_tool()]
NOW = datetime(2031, 12, 31, 23, 59, 59, tzinfo=UTC)
_CONTROL_TOKEN_PATTERN = re.compile(
    r"<[|｜][^<>\s]*?[|｜]?>|<\w+\|>|\[/?[A-Z_]{4,}\]|</?(?:s|think|tool_call|tool_response|assistant|user)>|<(?:start|end)_of_\w+>"
)
# The EOS tokens in these models' generation configs, which cannot be derived from their templates.
_DECLARED_STOP_TOKENS = {
    "deepseek": ["<｜end▁of▁sentence｜>"],
    "inkling": ["<|content_model_end_sampling|>"],
    "muse": ["<|eot|>"],
}


@functools.cache
def _train_small_tokenizer():
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(sorted(topics.values())[:30], vocab_size=600, show_progress=False)
    return tokenizer.to_str()


def _find_control_strings(source):
    """Return the control token strings in `source` and in its output, since some templates concatenate them."""
    template = ChatTemplate(source, SPECIAL_TOKENS)
    texts = [source, *SPECIAL_TOKENS.values()]
    results = [make_tool_result("a"), make_tool_result("b", 1)]
    for tool_round in (
        [],
        [make_tool_call_message(results[:1], "c"), results[0]],
        [make_tool_call_message(results, "c"), *results],
    ):
        messages = [
            {"role": "system", "content": "s"},
            make_user_message("u"),
            *tool_round,
            make_assistant_message("a", "r"),
            make_user_message("u"),
        ]
        try:
            texts.append(template.render(messages, TemplateContext([make_probe_tool()] * bool(tool_round))))
        except EpisodeError:
            continue
    return sorted({token for text in texts for token in _CONTROL_TOKEN_PATTERN.findall(text) if "'" not in token})


def make_chat_model(name, tokenizer_json=None, source=None, **options):
    """Build a model from the stock template `name` or from `source`, adding its control tokens to the tokenizer."""
    source = source or read_template(name)
    tokenizer = tokenizers.Tokenizer.from_str(tokenizer_json or _train_small_tokenizer())
    tokenizer.add_special_tokens(
        [tokenizers.AddedToken(text, normalized=False) for text in _find_control_strings(source)]
    )
    stop_tokens = [
        "</s>",
        *(token for family, tokens in _DECLARED_STOP_TOKENS.items() if name.startswith(family) for token in tokens),
    ]
    return ChatModel(
        tokenizer, source, SPECIAL_TOKENS, [tokenizer.token_to_id(token) for token in stop_tokens], **options
    )


@functools.cache
def load_stock_model(name):
    """Return the cached model for the stock template `name`."""
    return make_chat_model(name)


@functools.cache
def load_sentencepiece_tokenizer(form):
    """Return the JSON of Mistral's tokenizer in one of its two published forms, "metaspace" or "legacy"."""
    path = distribution("mistral-common").locate_file("mistral_common/data/mistral_instruct_tokenizer_240323.model.v3")
    processor = sentencepiece.SentencePieceProcessor(model_file=str(path))
    vocabulary = {processor.id_to_piece(token_id): token_id for token_id in range(len(processor))}
    merges = generate_merges(
        vocabulary, {piece: processor.get_score(token_id) for piece, token_id in vocabulary.items()}
    )
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    if form == "metaspace":
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    assert tokenizer.encode("Hello, wörld 123 你好").ids == processor.encode("Hello, wörld 123 你好")
    return tokenizer.to_str()


def make_renderer(model, tools=PROBE_TOOLS):
    """Return a renderer for `model` with the fixed time `NOW`."""
    return PromptRenderer(model, tools, {}, NOW)


def render_completion(model, message, tools):
    """Return the text that `model` would sample for `message`, without its stop token, and the end of its prompt."""
    question = make_user_message("QUESTION")
    results = [make_tool_result("RESULT", index, "run") for index in range(len(message.get("tool_calls", [])))]
    context = TemplateContext(model.template.adapt_tools(tools))
    prompt_tail = model.template.render([question], context).rpartition("QUESTION")[2]
    full_text = model.template.render([question, message, *results], context, False).rpartition("QUESTION")[2]
    # A turn in the history may lack the reasoning markers that the generation prompt ends with.
    while not full_text.startswith(prompt_tail):
        prompt_tail = re.sub(r"(</?think>|<\|channel>thought|<channel\|>)\s*$|.$", "", prompt_tail, flags=re.DOTALL)
    stop_patterns = [re.escape(model.tokenizer.decode([token])) for token in model.stop_ids]
    turn_end_pattern = "|".join([*stop_patterns, "<｜tool▁outputs▁begin｜>"])
    return re.split(turn_end_pattern, full_text.removeprefix(prompt_tail))[0], prompt_tail
