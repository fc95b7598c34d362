"""Tests of the per-token text that the viewer displays."""

import numpy as np
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from rollout_service.api.viewer.token_text import TokenTextDecoder
from rollout_service.chat import Tokenizer
from tests.support.models import decode_ids, encode_text, load_qwen_template
from tests.support.template_corpus import load_sentencepiece_tokenizer
from tests.support.viewer import MULTIBYTE_TEXT


@given(st.lists(st.integers(0, 400) | st.integers(0, 49157), max_size=30))
def test_token_texts_concatenate_to_the_decoded_text(ids):
    texts = TokenTextDecoder(load_qwen_template().tokenizer).decode_tokens(np.array(ids, np.int32))["texts"]
    assert len(texts) == len(ids) and "".join(texts) == decode_ids(ids)


def test_multi_token_character_belongs_to_its_last_token():
    decoder = TokenTextDecoder(load_qwen_template().tokenizer)
    emoji_ids = encode_text("🦜")
    decoded = decoder.decode_tokens(np.array([*emoji_ids, emoji_ids[0], 2, 10**6, -1], np.int32))
    assert decoded["texts"] == [*[""] * (len(emoji_ids) - 1), "🦜", "\ufffd", "<|im_end|>", "[1000000]", "[-1]"]
    assert " ".join(decoded["bytes"][token] for token in emoji_ids) == "f0 9f a6 9c" and decoded["controls"] == [2]


def test_sentencepiece_tokens_keep_their_spaces_and_bytes():
    reference = tokenizers.Tokenizer.from_str(load_sentencepiece_tokenizer("metaspace"))
    decoders = tokenizers.decoders
    reference.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    )
    decoded = TokenTextDecoder(Tokenizer(reference)).decode_tokens(
        np.array(reference.encode(f"It says {MULTIBYTE_TEXT}").ids, np.int32)
    )
    assert decoded["texts"][:2] == [" It", " says"] and decoded["texts"][-4:] == ["", "", "", "🦜"]
    assert "".join(decoded["texts"]) == f" It says {MULTIBYTE_TEXT}"
