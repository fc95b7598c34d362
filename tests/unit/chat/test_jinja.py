"""Compares the service's Jinja environment with that of transformers."""

import pytest
from jinja2.exceptions import SecurityError, TemplateError

from rollout_service.chat.jinja import compile_template
from rollout_service.chat.template import (
    make_assistant_message,
    make_probe_tool,
    make_tool_call_message,
    make_tool_result,
    make_user_message,
)
from tests.support.models import TEMPLATES, read_template

TOOL_RESULTS = [make_tool_result("<b> & 'é'"), make_tool_result("second", 1)]
OPENING = [{"role": "system", "content": "Be brief."}, make_user_message("Question")]
CONVERSATIONS = [
    ([make_user_message("Question")], None),
    ([{"role": "user", "content": [{"type": "text", "text": "Question"}]}], None),
    ([*OPENING, make_assistant_message("Answer", "Reasoning"), make_user_message("Next")], None),
    ([*OPENING, make_tool_call_message(TOOL_RESULTS, "<é>"), *TOOL_RESULTS], [make_probe_tool()]),
]


def render_or_get_error(template, messages, tools):
    try:
        return template.render(
            messages=messages,
            tools=tools,
            add_generation_prompt=True,
            bos_token="<s>",
            eos_token="</s>",
            strftime_now=str,
        )
    except Exception as error:
        return type(error), str(error)


def test_every_stock_template_renders_as_in_transformers():
    from transformers.utils.chat_template_utils import _compile_jinja_template

    names = [path.stem for path in TEMPLATES.glob("*.jinja")]
    assert any("endgeneration" in read_template(name) for name in names)
    for name in names:
        actual = compile_template(read_template(name))
        expected = _compile_jinja_template(read_template(name))
        for conversation in CONVERSATIONS:
            assert render_or_get_error(actual, *conversation) == render_or_get_error(expected, *conversation), name


def test_raise_exception_raises_a_template_error():
    with pytest.raises(TemplateError, match="no system message"):
        compile_template("{{ raise_exception('no system message') }}").render()


@pytest.mark.parametrize(
    "source", ["{{ namespace(_private=1) }}", "{% set state = namespace() %}{% set state._private = 1 %}"]
)
def test_a_namespace_rejects_underscore_attributes(source):
    with pytest.raises(SecurityError, match="_private"):
        compile_template(source).render()


@pytest.mark.parametrize("source", ["{{ message.clear() }}", "{{ dict.clear(message) }}"])
def test_a_template_cannot_mutate_its_inputs(source):
    message = make_user_message("Question")
    with pytest.raises(TemplateError):
        compile_template(source).render(message=message)
    assert message == make_user_message("Question")
