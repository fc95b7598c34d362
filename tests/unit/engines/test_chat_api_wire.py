"""Parsing of a chat API's retry headers."""

import time
from email.utils import formatdate

import pytest

from rollout_service.engines.chat_api.wire import parse_retry_after_s


def test_retry_after_ms_takes_precedence():
    assert parse_retry_after_s({"retry-after-ms": "250", "retry-after": "1"}) == 0.25


def test_retry_after_accepts_a_date():
    assert 3000 < parse_retry_after_s({"retry-after": formatdate(time.time() + 3600, usegmt=True)}) <= 3600


@pytest.mark.parametrize("value", ["", "soon", "-1", "nan", "inf"])
def test_invalid_retry_after_is_ignored(value):
    assert parse_retry_after_s({"retry-after": value}) is None
