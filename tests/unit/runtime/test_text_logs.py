"""Tests the text format of log records."""

import asyncio
import logging

from rollout_service.runtime import logs


def format_warning(message):
    return logs.TextFormatter().format(logging.makeLogRecord({"msg": message, "levelname": "WARNING"}))


async def test_bound_fields_appear_only_in_the_records_of_their_task():
    async def format_in_episode():
        logs.bind_log_fields(run="first", task="a b")
        logs.bind_log_fields(episode=2)
        return format_warning("failed")

    line = await asyncio.create_task(format_in_episode())
    assert line.endswith(' WARNING [run="first" task="a b" episode=2] failed')
    assert format_warning("outside").endswith(" WARNING outside")


def test_continuation_lines_are_indented_so_that_they_cannot_forge_a_record():
    first_line, second_line = format_warning("failed\n2026-01-01 ERROR forged").splitlines()
    assert first_line.endswith(" WARNING failed")
    assert second_line.startswith("    ")
