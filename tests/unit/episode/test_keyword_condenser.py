"""Extractive summaries."""

import pytest

from rollout_service.episode.condensing.keyword import KeywordCondenser
from tests.support.long_pages import FACT, make_page


@pytest.mark.parametrize(
    ("passage", "question", "fact"),
    [
        (make_page(1, 40, FACT), "What is the code of the Zanzibar vault?", FACT),
        (make_page(1, 40, FACT), "", FACT),
        (
            "今天的天气很好，我们去公园散步。" * 15 + "金库的密码是蓝色月亮。" + "河边有很多小船，孩子们在玩。" * 15,
            "金库的密码是什么？",
            "金库的密码是蓝色月亮。",
        ),
    ],
    ids=["with_question", "without_question", "chinese"],
)
async def test_summary_retains_the_fact(passage, question, fact):
    summary = await KeywordCondenser(0.2).summarise(passage, question)
    assert fact in summary and len(summary) <= len(passage) // 4
