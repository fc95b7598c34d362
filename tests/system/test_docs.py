"""Checks that the documentation's tables agree with the source, and that its links resolve."""

import re

import pytest
from pydantic_core import PydanticUndefined

from rollout_service.settings import Settings
from rollout_service.task import Budget, Condense, Sampling, Task
from tests.support.manual import read_page
from tests.support.programs import ROOT

SETTINGS_PAGE = "docs/reference/cli-and-settings.md"
DOC_PAGES = sorted(str(path.relative_to(ROOT)) for path in (ROOT / "docs").rglob("*.md"))
RELATIVE_LINK_PATTERN = re.compile(r"\]\((?!http)([^)#]*)#?([^)]*)\)")


def format_default(default):
    """Return the table cell for the default value of a setting."""
    if default is PydanticUndefined:
        return "required"
    if isinstance(default, list):
        default = " ".join(default)
    if default in (None, "", {}):
        return ""
    return f"`{default}`".lower()


def render_settings_table():
    """Return the Markdown table of all settings."""
    rows = ["| Setting | Default | Meaning |", "|---|---|---|"]
    for name, field in Settings.model_fields.items():
        rows.append(f"| `{name}` | {format_default(field.default)} | {field.description} |")
    return "\n".join(rows)


def test_settings_table_matches_the_settings_class():
    expected_table = render_settings_table()
    assert expected_table in read_page(SETTINGS_PAGE), f"Replace the table in {SETTINGS_PAGE} with:\n{expected_table}"


@pytest.mark.parametrize("schema", [Task, Sampling, Budget, Condense])
def test_every_task_field_is_documented(schema):
    text = read_page("docs/reference/tasks-and-groups.md") + read_page("docs/guides/context.md")
    assert [name for name in schema.model_fields if not re.search(rf"`{name}\.?`", text)] == []


def test_readme_links_to_every_page():
    readme = read_page("README.md")
    assert [page for page in DOC_PAGES if f"({page})" not in readme] == []


@pytest.mark.parametrize("page", ["README.md", *DOC_PAGES])
def test_relative_links_resolve(page):
    page_path = ROOT / page
    for target, anchor in RELATIVE_LINK_PATTERN.findall(read_page(page)):
        target_path = page_path.parent / (target or page_path.name)
        assert target_path.is_file(), target
        if anchor:
            heading_pattern = rf"^#+ {anchor.replace('-', '(?:-|,? )')}$"
            target_text = target_path.read_text(encoding="utf-8")
            assert re.search(heading_pattern, target_text, re.IGNORECASE | re.MULTILINE), f"{target}#{anchor}"
