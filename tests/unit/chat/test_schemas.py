"""Tool schemas validate correct calls, and prompts show their types."""

import enum
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field

from rollout_service.chat.template import make_probe_tool, make_user_message
from rollout_service.envs.tools import create_tool_from_function, create_tool_from_schema
from tests.support.models import decode_ids
from tests.support.template_corpus import load_stock_model, make_renderer


class Version(enum.StrEnum):
    OLD = "3.11"
    NEW = "3.12"


class Node(BaseModel):
    postcode: str
    children: list["Node"] = []


def configure(
    node: Node,
    version: Version,
    size: Annotated[int, Field(le=10**20)],
    strict: bool | None = None,
    level: Literal[71, 72] = 71,
):
    """Configures."""


def make_schema(properties):
    return {"type": "function", "function": {"name": "run", "parameters": {"type": "dict", "properties": properties}}}


def render_tools(name, tools):
    model = load_stock_model(name)
    return decode_ids(make_renderer(model, tools).render_prompt([make_user_message("Hi")]).ids, model)


@pytest.mark.parametrize("name", ["gptoss", "gemma4", "qwen3_coder", "nemotron_3_nano", "qwen3"])
def test_the_prompt_shows_models_enums_and_optional_types(name):
    prompt = render_tools(name, [create_tool_from_function("configure", configure, takes_self=False).schema]).lower()
    assert [word for word in ("postcode", "children", "3.12", "boolean", "null", "72") if word not in prompt] == []


@pytest.mark.parametrize("name", ["gptoss", "gemma4", "qwen3_coder"])
def test_a_schema_that_the_template_renders_completely_is_unchanged(name):
    tool = make_probe_tool()
    tool["function"]["parameters"]["properties"] |= {
        "count": {"type": "integer", "default": 3},
        "mode": {"type": "string", "enum": ["a", "b"], "default": "a"},
        "tags": {"type": "array", "items": {"type": "string"}},
        "point": {"type": "object", "properties": {"x": {"type": "number"}}},
        "anything": {},
    }
    assert load_stock_model(name).template.adapt_tools([tool]) == [tool]


def test_a_tool_without_a_description_renders_in_gpt_oss():
    assert "type run" in render_tools("gptoss", [make_schema({})])


def test_python_type_names_validate_like_json_types():
    tool = create_tool_from_schema(
        make_schema({"x": {"type": "tuple", "items": {"type": "float"}}, "type": {"type": "any"}})
    )
    assert tool.validate({"x": [1.5], "type": None}) == {"x": [1.5], "type": None}
    with pytest.raises(ValueError, match="not of type 'number'"):
        tool.validate({"x": ["a"]})


def test_an_unknown_type_name_is_rejected():
    with pytest.raises(ValueError, match="the type 'matrix' is not one of"):
        create_tool_from_schema(make_schema({"x": {"type": "matrix"}}))


@pytest.mark.parametrize("function", [lambda *numbers: 0, lambda numbers, /: 0])
def test_a_parameter_that_cannot_be_passed_by_name_is_rejected(function):
    with pytest.raises(TypeError, match="the parameter 'numbers'"):
        create_tool_from_function("add", function, takes_self=False)
