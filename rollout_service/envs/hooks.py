"""Hooks, the methods with reserved names: their signatures, and the conversion of a task's args for `reset`."""

import contextlib
import inspect
import re
from types import NoneType, SimpleNamespace, UnionType
from typing import Any, Union, get_args, get_origin, get_type_hints

import docstring_parser
from pydantic import TypeAdapter, ValidationError

from .protocol import Endpoint

HOOK_NAMES = frozenset({"reset", "respond", "is_done", "get_reward", "close"})
_RESPOND_PARAMETER_NAMES = ("message", "text", "content", "reply")
_OPTIONAL_HOOK_PARAMETERS = {"respond": "sampled_text", "get_reward": "messages"}
_SCALAR_ADAPTERS: dict[type, TypeAdapter[Any]] = {scalar: TypeAdapter(scalar) for scalar in (int, float, bool)}


def takes_self(cls: type, method_name: str) -> bool:
    """Return whether the method's signature, as read from `cls`, starts with `self`."""
    return not isinstance(inspect.getattr_static(cls, method_name), staticmethod | classmethod)


def get_hook_signature(cls: type, hook: str) -> inspect.Signature:
    """Return the signature of `hook` without `self`, or an empty signature if `cls` has no such method.

    Raises:
        ValueError: If `cls` has an attribute of that name that cannot be the hook.
    """
    function = getattr(cls, hook, None)
    if not callable(function):
        if hasattr(cls, hook) and hook in ("reset", "respond", "get_reward"):
            raise ValueError(f"{hook} must be a method, not a property or an attribute")
        return inspect.Signature()
    parameters = _get_method_parameters(cls, hook)
    if hook != "reset" and _has_tool_signature(hook, parameters, inspect.getdoc(function) or ""):
        expected_parameters = "message" if hook == "respond" else ""
        raise ValueError(
            f"{hook} looks like a tool, but the name is reserved for a hook that the model cannot call. "
            f"Rename the tool or, if it is the hook, define it as {hook}({expected_parameters})"
        )
    namespace = getattr(inspect.unwrap(function), "__globals__", {})
    return inspect.Signature([_resolve_annotation(parameter, namespace) for parameter in parameters])


def is_agent_class(cls: type) -> bool:
    """Return whether `cls.run` is the agent hook. The name is not reserved, so a `run` written as a tool is a tool.

    Raises:
        ValueError: If `run` uses its parameter as an endpoint, but neither names nor annotates it as one.
    """
    function = getattr(cls, "run", None)
    if not inspect.isroutine(function):
        return False
    parameters = _get_method_parameters(cls, "run")
    if len(parameters) != 1:
        return False
    unwrapped = inspect.unwrap(function)
    name = parameters[0].name
    annotation = _resolve_annotation(parameters[0], getattr(unwrapped, "__globals__", {})).annotation
    if annotation not in (inspect.Parameter.empty, Any, object):
        return annotation in (Endpoint, "Endpoint")
    if docstring_parser.parse(inspect.getdoc(function) or "").params:
        return False
    with contextlib.suppress(OSError, TypeError):  # The source code is not available.
        if name != "endpoint" and re.search(rf"(?<![\w.]){name}\.base_url\b", inspect.getsource(unwrapped)):
            raise ValueError(
                f"run reads {name}.base_url, which a tool argument does not have; define an agent as run(endpoint)"
            )
    return name == "endpoint"


def accepts_none(parameter: inspect.Parameter | None) -> bool:
    """Return whether the annotation of `parameter` allows None."""
    return parameter is not None and any(type_ in (NoneType, Any, object) for type_ in _get_annotated_types(parameter))


def coerce_to_annotation(value: Any, parameter: inspect.Parameter | None) -> Any:
    """Convert `value` between text, numbers and booleans to match the annotation of `parameter`.

    Task files do not always preserve these types, and a comparison such as `"84" == 84` would silently score 0.

    Raises:
        TypeError: If the conversion is impossible or ambiguous.
    """
    if parameter is None:
        return value
    types = [type_ for type_ in _get_annotated_types(parameter) if type_ is not NoneType]
    if not types or type(value) in types:
        return value
    if types == [str] and isinstance(value, bool):  # The original text may have been true, True or TRUE.
        raise TypeError(f"{parameter.name} must be text, not {value}; quote it, or pass --text-column {parameter.name}")
    if types == [str] and isinstance(value, int | float):
        return str(value)
    if isinstance(value, str) and all(type_ in (int, float, bool) for type_ in types):
        for type_, adapter in _SCALAR_ADAPTERS.items():
            if type_ in types:
                with contextlib.suppress(ValidationError):
                    return adapter.validate_python(value.strip())
        type_names = " or ".join(type_.__name__ for type_ in types)
        raise TypeError(f"{parameter.name} must be {type_names}, not {value!r:.60}")
    return value


def _get_method_parameters(cls: type, method_name: str) -> list[inspect.Parameter]:
    """Return the method's parameters without `self`."""
    parameters = list(inspect.signature(getattr(cls, method_name)).parameters.values())
    return parameters[1:] if takes_self(cls, method_name) else parameters


def _has_tool_signature(hook: str, parameters: list[inspect.Parameter], docstring: str) -> bool:
    """Return whether a method named `hook` requires or documents a parameter that the service would not pass."""
    if hook == "respond":
        if not parameters:
            return True
        first, *parameters = parameters
        if first.kind is not first.VAR_POSITIONAL and first.name.strip("_") not in ("", *_RESPOND_PARAMETER_NAMES):
            return True
    documented_names = {parameter.arg_name for parameter in docstring_parser.parse(docstring).params}
    return any(
        parameter.default is parameter.empty or parameter.name in documented_names
        for parameter in parameters
        if parameter.name != _OPTIONAL_HOOK_PARAMETERS.get(hook)
        and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    )


def _resolve_annotation(parameter: inspect.Parameter, namespace: dict[str, Any]) -> inspect.Parameter:
    """Evaluate a string annotation in `namespace`, or return `parameter` unchanged if that fails.

    Each parameter is resolved separately, because some annotations use names that only a type checker imports.
    """
    with contextlib.suppress(Exception):
        hints = get_type_hints(SimpleNamespace(__annotations__={parameter.name: parameter.annotation}), namespace)
        return parameter.replace(annotation=hints[parameter.name])
    return parameter


def _get_annotated_types(parameter: inspect.Parameter) -> tuple[Any, ...]:
    """Return the members of a union annotation, or else the annotation itself."""
    annotation = parameter.annotation
    return get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)
