"""Inspection of environment classes: tool schemas, hooks and the arguments of `reset`."""

import enum
import threading
from typing import Literal

import pydantic
import pytest

from rollout_service.envs.errors import EnvironmentSetupError
from rollout_service.envs.spec import EnvironmentSpec
from rollout_service.errors import SetupError
from rollout_service.settings import EnvSettings
from rollout_service.task import Task


class Colour(enum.Enum):
    RED = "red"


def test_tool_schemas_are_derived_from_signatures_and_docstrings():
    class Painter:
        def paint(self, json: int, shade: Literal["dark", "light"] = "dark", colours: list[Colour] | None = None):
            """Paint a wall.

            Args:
                json: The wall's number.
            """

        @staticmethod
        def rest(anything): ...

        def _hidden(self): ...

        def reset(self): ...

    environment = EnvironmentSpec("painter", Painter)
    paint, rest = (schema["function"] for schema in environment.schemas)
    assert (paint["name"], paint["description"], paint["parameters"]["required"]) == (
        "paint",
        "Paint a wall.",
        ["json"],
    )
    assert paint["parameters"]["properties"]["json"] == {"type": "integer", "description": "The wall's number."}
    assert paint["parameters"]["properties"]["shade"]["enum"] == ["dark", "light"]
    assert rest["parameters"] == {"type": "object", "properties": {"anything": {}}, "required": ["anything"]}
    assert environment.tools["paint"].validate({"json": "3", "colours": ["red"]}) == {
        "json": 3,
        "colours": [Colour.RED],
    }


def test_method_without_a_valid_schema_is_rejected():
    class Invalid:
        def helper(self, lock: threading.Thread): ...

    with pytest.raises(
        SetupError, match="cannot derive a tool schema for helper; if it is not a tool, start its name with _"
    ):
        EnvironmentSpec("odd", Invalid)


@pytest.mark.parametrize(
    ("hook", "value"),
    [
        ("respond", lambda self, answer: None),
        ("respond", lambda self, message, customer: None),
        ("close", lambda self, ticket: None),
        ("get_reward", property(lambda self: 1)),
    ],
)
def test_attribute_that_cannot_be_its_hook_is_rejected(hook, value):
    with pytest.raises(SetupError, match=f"{hook} (looks like a tool|must be a method)"):
        EnvironmentSpec("odd", type("Invalid", (), {hook: value}))


def test_reset_arguments_are_converted_to_their_annotations():
    class Typed:
        def reset(self, hard: bool = True, a: int = 1, o: "str | None" = "", **row): ...

    def bind_arguments(**args):
        task = Task.model_validate({"prompt": "Go.", "env": "typed", "args": args})
        return EnvironmentSpec("typed", Typed).bind_reset_arguments(task)

    assert bind_arguments(hard="false", a=2.5, o=5) == {"prompt": "Go.", "hard": False, "a": 2.5, "o": "5"}
    assert bind_arguments(a=None, o=None, other=None) == {"prompt": "Go.", "o": None, "other": None}
    for args in {"hard": "very"}, {"a": "abc"}, {"o": True}:
        with pytest.raises(TypeError, match="must be"):
            bind_arguments(**args)


def test_pydantic_model_and_field_defaults_define_a_tool():
    class Model(pydantic.BaseModel):
        def roll(self, n: int = pydantic.Field(3, description="Dice.", ge=1)): ...

    (tool,) = EnvironmentSpec("model", Model).tools.values()
    assert tool.schema["function"]["parameters"]["properties"]["n"]["description"] == "Dice."
    assert (tool.validate({}), tool.validate({"n": 2})) == ({"n": 3}, {"n": 2})
    with pytest.raises(ValueError, match="greater than or equal to 1"):
        tool.validate({"n": 0})


def test_unknown_option_is_rejected_by_name():
    class Shop:
        def __init__(self, size=1): ...

    with pytest.raises(EnvironmentSetupError, match=r"environment 'shop': .*Shop.__init__\(\).*'colour'"):
        EnvironmentSpec("shop", Shop, EnvSettings(options={"colour": "red"}))


def test_reward_weights_must_match_reward_funcs_in_length():
    class Shop:
        reward_funcs = (len, len)
        reward_weights = (1, 2, 3)

    with pytest.raises(EnvironmentSetupError) as raised:
        EnvironmentSpec("shop", Shop)
    assert raised.value.reason == "reward_weights has 3 items, but reward_funcs has 2"
