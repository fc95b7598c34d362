"""Splitting text into chunks."""

from hypothesis import given
from hypothesis import strategies as st

from rollout_service.text_chunks import split_into_chunks


@given(st.text(" \n.。ab", max_size=200), st.integers(1, 40))
def test_chunks_partition_the_text_within_the_size_limit(text, max_chars):
    chunks = list(split_into_chunks(text, max_chars))
    assert "".join(chunks) == text and all(0 < len(chunk) <= max_chars for chunk in chunks)


def test_chunks_end_at_a_paragraph_or_sentence_boundary():
    assert next(split_into_chunks("One two. Three more\n\nfour. A\nsix seven", 30)) == "One two. Three more\n\n"
    assert next(split_into_chunks("One two three four. Five six seven", 30)) == "One two three four. "
    assert next(split_into_chunks("一二三四五六。七八，九十一二", 10)) == "一二三四五六。"
