"""Derives a tool's JSON schema and argument validator from its signature and docstring."""

import inspect
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, get_type_hints

import docstring_parser
from jsonschema import Draft202012Validator
from jsonschema.exceptions import best_match
from jsonschema.validators import validator_for
from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema
from referencing import Registry

from ..chat.schemas import normalize_types
from ..task import format_validation_error


@dataclass(frozen=True)
class ToolSpec:
    """The schema of one tool, and the validator of its arguments."""

    schema: dict[str, Any]
    """In OpenAI's format, which chat templates take."""
    validate: Callable[[dict[str, Any]], dict[str, Any]]
    """Returns the keyword arguments of the call, or raises ValueError with a message for the model."""


def create_tool_from_schema(schema: dict[str, Any]) -> ToolSpec:
    """Return the tool for an OpenAI `schema`, such as one that a server lists at start-up."""
    json.dumps(schema, ensure_ascii=False).encode()  # Raises for a value that no prompt or group could contain.
    parameters = normalize_types(schema["function"].get("parameters", {}))
    if parameters:
        schema = schema | {"function": schema["function"] | {"parameters": parameters}}
    # The registry is empty because the default one would fetch the URL of a `$ref`.
    validator = validator_for(parameters, Draft202012Validator)(parameters, registry=Registry())

    def validate(arguments: dict[str, Any]) -> dict[str, Any]:
        error = best_match(validator.iter_errors(arguments))
        if error:
            raise ValueError(f"{error.json_path.removeprefix('$.')}: {error.message}".removeprefix("$: "))
        return arguments

    return ToolSpec(schema, validate)


class _PlainSchemaGenerator(GenerateJsonSchema):
    """Omits field titles and keeps the key order, as in the schemas that models are trained on."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def sort(self, value: Any, parent_key: str | None = None) -> Any:
        return value


def create_tool_from_function(name: str, function: Callable[..., Any], takes_self: bool) -> ToolSpec:
    """Return the tool `name` for `function`. With `takes_self`, the first parameter is not part of the schema."""
    docstring = docstring_parser.parse(inspect.getdoc(function) or "")
    descriptions = {parameter.arg_name: parameter.description for parameter in docstring.params}
    type_hints = get_type_hints(function, include_extras=True)
    parameters = list(inspect.signature(function).parameters.values())[1 if takes_self else 0 :]
    has_var_keyword = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    for parameter in parameters:
        # `*args, **kwargs` is the signature of a wrapper, which passes keyword arguments on.
        is_wrapper = has_var_keyword and parameter.name.strip("_") in ("args", "")
        if parameter.kind is parameter.POSITIONAL_ONLY or (
            parameter.kind is parameter.VAR_POSITIONAL and not is_wrapper
        ):
            raise TypeError(
                f"the parameter {parameter.name!r} is {parameter.kind.description}, but a model passes arguments by "
                "name; use a named parameter, with a list type for several values"
            )
    # The fields get generated names, because pydantic does not allow parameter names such as `json`, `copy` or `_id`.
    parameters_by_field = {
        f"f{index}": parameter
        for index, parameter in enumerate(parameters)
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    }
    fields: dict[str, Any] = {}
    for field_name, parameter in parameters_by_field.items():
        description = descriptions.get(parameter.name)
        field_options: Any = {"description": description} if description else {}
        field = Field(alias=parameter.name, **field_options)
        default = ... if parameter.default is parameter.empty else parameter.default
        fields[field_name] = (Annotated[type_hints.get(parameter.name, Any), field], default)
    config = ConfigDict(extra="allow" if has_var_keyword else "forbid", coerce_numbers_to_str=True)
    model: type[BaseModel] = create_model(name, __config__=config, **fields)

    def validate(arguments: dict[str, Any]) -> dict[str, Any]:
        try:
            values = model.model_validate(arguments)
        except ValidationError as error:
            raise ValueError(format_validation_error(error)) from None
        named_arguments = {
            parameter.name: getattr(values, field_name)
            for field_name, parameter in parameters_by_field.items()
            if parameter.name in arguments or isinstance(parameter.default, FieldInfo)
        }
        return named_arguments | (values.model_extra or {})

    schema = model.model_json_schema(schema_generator=_PlainSchemaGenerator)
    schema = {key: value for key, value in schema.items() if key not in ("title", "additionalProperties")}
    function_schema = {"name": name, "description": (docstring.description or "").strip(), "parameters": schema}
    return ToolSpec({"type": "function", "function": function_schema}, validate)
