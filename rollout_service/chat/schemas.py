"""Reads the JSON schemas of tools, and rewrites them for chat templates that render only some keywords."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

_TYPE_ALIASES = {
    "object": ("dict", "hashmap", "map"),
    "array": ("list", "tuple", "set", "arraylist"),
    "number": ("float", "double"),
    "integer": ("int", "long"),
    "string": ("str", "char"),
    "boolean": ("bool",),
    "null": ("none",),
}
_JSON_TYPES = {alias: name for name, aliases in _TYPE_ALIASES.items() for alias in (name, *aliases)}
"""The JSON type for each lowercase type name that function calling datasets such as BFCL use."""
_SCHEMA_MAP_KEYWORDS = ("properties", "patternProperties", "$defs", "definitions")
_SCHEMA_KEYWORDS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf", "not", "then", "else")
_MAX_EXPANDED_REFERENCES = 256
"""Bounds the expansion of one schema, which can be exponential in its size."""


def _map_subschemas(schema: Schema, transform: Callable[[Any], Any]) -> Schema:
    """Return a copy of `schema` with `transform` applied to each direct subschema."""
    result = dict(schema)
    for keyword, value in schema.items():
        if keyword in _SCHEMA_MAP_KEYWORDS and isinstance(value, dict):
            result[keyword] = {name: transform(item) for name, item in value.items()}
        elif keyword in _SCHEMA_KEYWORDS:
            result[keyword] = [transform(item) for item in value] if isinstance(value, list) else transform(value)
    return result


def _get_list(schema: Schema, keyword: str) -> list[Any]:
    value = schema.get(keyword, [])
    return value if isinstance(value, list) else [value]


def normalize_types(schema: Any) -> Any:
    """Return `schema` with JSON's type names, such as `object` for `dict`. Raise ValueError for an unknown type."""
    if not isinstance(schema, dict):
        return schema
    result = _map_subschemas(schema, normalize_types)
    names = [str(name).lower() for name in _get_list(schema, "type")]
    if "any" in names:
        del result["type"]
    elif not _JSON_TYPES.keys() >= set(names):
        raise ValueError(f"the type {schema['type']!r} is not one of {', '.join(_TYPE_ALIASES)}")
    elif names:
        types = [_JSON_TYPES[name] for name in names]
        result["type"] = types if isinstance(schema["type"], list) else types[0]
    return result


def _resolve_reference(reference: Any, root: Schema) -> Schema:
    """Return the subschema of `root` at the JSON pointer `reference`, or an empty schema if there is none."""
    if not (isinstance(reference, str) and reference.startswith("#")):
        return {}
    target: Any = root
    for part in unquote(reference).split("/")[1:]:
        key = part.replace("~1", "/").replace("~0", "~")
        children = {str(index): item for index, item in enumerate(target)} if isinstance(target, list) else target
        target = children.get(key) if isinstance(children, dict) else None
    return target if isinstance(target, dict) else {}


def _inline_references(schema: Any, root: Schema) -> Any:
    """Return `schema` with each `$ref` and `allOf` merged into its parent. Recursion keeps only the type."""
    expansion_count = 0

    def expand(node: Any, ancestors: tuple[Any, ...]) -> Any:
        nonlocal expansion_count
        if not isinstance(node, dict):
            return node
        own = {key: value for key, value in node.items() if key not in ("$ref", "$defs", "definitions")}
        own = _map_subschemas(own, lambda child: expand(child, ancestors))
        parts = [*_get_list(own, "allOf"), own]
        if "$ref" in node:
            target = _resolve_reference(node["$ref"], root)
            expansion_count += 1
            if node["$ref"] in ancestors or expansion_count > _MAX_EXPANDED_REFERENCES:
                target = {key: target[key] for key in ("type", "enum") if key in target}
            parts.insert(0, expand(target, (*ancestors, node["$ref"])))
        merged: Schema = {}
        for part in parts:
            for key, value in part.items() if isinstance(part, dict) else ():
                is_extended = key in ("properties", "required") and type(merged.get(key)) is type(value)
                if is_extended and isinstance(value, dict | list):
                    merged[key] = merged[key] | value if isinstance(value, dict) else merged[key] + value
                elif key != "allOf":
                    merged[key] = value
        return merged

    return expand(schema, ())


def get_parameter_schemas(function: Schema) -> Schema:
    """Return the schema of each parameter of the tool `function`, by name."""
    parameters = function.get("parameters")
    if not isinstance(parameters, dict):
        return {}
    if "$ref" in parameters or "allOf" in parameters:
        parameters = _inline_references(parameters, parameters)
    properties = parameters.get("properties")
    return properties if isinstance(properties, dict) else {}


def get_alternatives(schema: Any, root: Schema) -> list[Schema]:
    """Return one schema for each type that `schema` allows. Each has one JSON `type`, or none if it allows any value.

    `root` is the schema against which references are resolved.
    """
    return _split_union(_inline_references(schema, root))


def _split_union(schema: Any) -> list[Schema]:
    """Implement `get_alternatives` for a schema without references."""
    if not isinstance(schema, dict):
        return [{}]
    common = {key: value for key, value in schema.items() if key not in ("anyOf", "oneOf", "nullable", "const")}
    null = [{"type": "null"}] if schema.get("nullable") is True else []
    members = [member for member in _get_list(schema, "anyOf") + _get_list(schema, "oneOf") if isinstance(member, dict)]
    if members:
        return [alternative for member in members for alternative in _split_union(common | member)] + null
    values = [schema["const"]] if "const" in schema else _get_list(schema, "enum")
    if values:
        values_by_type: dict[str, list[Any]] = {}
        for value in values:
            type_name = "null" if value is None else _JSON_TYPES.get(type(value).__name__, "string")
            values_by_type.setdefault(type_name, []).append(value)
        return [common | {"type": name, "enum": items} for name, items in values_by_type.items()] + null
    common.pop("enum", None)
    common.pop("type", None)
    types = [_JSON_TYPES.get(str(name).lower()) for name in _get_list(schema, "type")]
    return ([common | {"type": name} if name else common for name in types] or [common]) + null


def _simplify(schema: Any) -> Any:
    """Rewrite `schema`, which has no references, with one `type` and `nullable` where that is equivalent."""
    if not isinstance(schema, dict):
        return schema
    alternatives = _split_union(schema)
    non_null = [alternative for alternative in alternatives if alternative.get("type") != "null"]
    if len(non_null) == 1:
        schema = non_null[0] | ({"nullable": True} if len(alternatives) > 1 else {})
    return _map_subschemas({key: value for key, value in schema.items() if key != "title"}, _simplify)


def _iterate_type_words(schema: Any) -> Iterator[str]:
    """Yield the types, field names and enum values of `schema`, which has no references."""
    for alternative in _split_union(schema):
        if "enum" in alternative:
            yield from (value if isinstance(value, str) else json.dumps(value) for value in alternative["enum"])
        elif alternative.get("type") not in (None, "object", "array"):
            yield alternative["type"]
        properties = alternative.get("properties")
        for name, child in properties.items() if isinstance(properties, dict) else ():
            yield name
            yield from _iterate_type_words(child)
        for keyword in ("items", "prefixItems", "additionalProperties"):
            for child in _get_list(alternative, keyword):
                yield from _iterate_type_words(child)


def _count_words(text: str) -> Counter[str]:
    # gpt-oss renders TypeScript types, in which an integer is a `number`.
    return Counter(re.findall(r"[^\W_]+", text.lower().replace("integer", "number")))


def adapt_function_schema(function: Schema, render: Callable[[Schema], str]) -> Schema:
    """Return the tool `function` in a form in which a template renders every type, field and enum value.

    A parameter that the template renders completely is unchanged. Any other is simplified. If that is not enough, its
    schema is also appended to its description.

    Args:
        function: The `function` object of a tool.
        render: Returns the prompt for a `function` object, or an empty string if the template raises.
    """
    parameters = function.get("parameters")
    parameters = parameters if isinstance(parameters, dict) else {}

    def render_parameter(schema: Any) -> str:
        probe_parameters = {"type": "object", "properties": {"probe": schema}, "required": []}
        return render({"name": "probe", "description": "", "parameters": probe_parameters})

    def adapt_parameter(schema: Any) -> Any:
        inlined = _inline_references(schema, parameters) if isinstance(schema, dict) else {}
        expected_words = _count_words(" ".join(_iterate_type_words(inlined)))
        simplified = _simplify(inlined)
        # Words in the description and in the default do not show the type.
        annotations = {key: simplified[key] for key in ("description", "default") if key in simplified}
        other_words = _count_words(render_parameter(annotations))
        for candidate in (schema, simplified):
            text = render_parameter(candidate)
            has_type = isinstance(candidate, dict) and ("type" in candidate or "type" not in simplified)
            if text and has_type and expected_words <= _count_words(text) - other_words:
                return candidate
        constraints = {key: value for key, value in simplified.items() if key != "description"}
        description = f"{simplified.get('description', '')} JSON schema: {json.dumps(constraints, ensure_ascii=False)}"
        described = {"description": description.lstrip()}
        without_default = {key: value for key, value in simplified.items() if key != "default"}
        candidates = (simplified | described, without_default | described)
        return next((candidate for candidate in candidates if render_parameter(candidate)), described)

    properties = {name: adapt_parameter(schema) for name, schema in get_parameter_schemas(function).items()}
    if properties and properties != parameters.get("properties"):
        function = function | {"parameters": _inline_references(parameters, parameters) | {"properties": properties}}
    return function if render(function) else {"description": ""} | function
