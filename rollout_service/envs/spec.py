"""A registered environment: the hooks, tools and reward functions that its class defines."""

import functools
import inspect
import reprlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from pydantic import BaseModel

from ..errors import format_exception
from ..settings import EnvSettings
from ..task import Task
from .call_target import CallTarget
from .errors import EnvironmentSetupError
from .executors.fork_server import ForkServer
from .hooks import HOOK_NAMES, accepts_none, coerce_to_annotation, get_hook_signature, is_agent_class, takes_self
from .limiter import InstanceLimiter
from .tools import ToolSpec, create_tool_from_function, create_tool_from_schema


class RewardFunction(NamedTuple):
    """A reward function in TRL's calling convention, with its weight. One call scores a whole group."""

    function: Callable[..., Any]
    weight: float

    @property
    def name(self) -> str:
        function = self.function.func if isinstance(self.function, functools.partial) else self.function
        return str(getattr(function, "__name__", type(function).__name__))


class EnvironmentSpec:
    """The result of inspecting an environment class at start-up.

    Args:
        name: The value of a task's `env` that selects this environment.
        cls: The environment class.
        settings: The environment's table in the config file.
        extra_reward_functions: Reward functions in addition to the class's `reward_funcs`.
        isolate_agent: Whether an agent is isolated if neither `settings` nor `cls` specifies `isolated`.

    Attributes:
        is_agent: Whether the class's `run` hook runs the episode, with its own tools.
        limiter: Limits the live instances and counts the stuck calls.
        fork_server: Creates a process per instance if the environment is isolated, otherwise None.
        reward_fork_server: Creates the processes for `isolated_reward_indices`. It starts on first use.
        isolated_reward_indices: The reward functions of an in-process environment that need a main thread.

    Raises:
        EnvironmentSetupError: If the class is not a valid environment, or does not accept `settings.options`.
    """

    def __init__(
        self,
        name: str,
        cls: type,
        settings: EnvSettings | None = None,
        extra_reward_functions: Sequence[RewardFunction] = (),
        *,
        isolate_agent: bool = False,
    ) -> None:
        settings = settings or EnvSettings()
        self.name = name
        self.cls = cls
        self.options = settings.options
        try:
            self._hook_signatures = {hook: get_hook_signature(cls, hook) for hook in sorted(HOOK_NAMES)}
            self.is_agent = is_agent_class(cls)
        except ValueError as error:
            raise EnvironmentSetupError(name, str(error)) from None
        self.reward_functions = [*self._read_reward_functions(), *extra_reward_functions]
        self._validate_options()

        self.tools: dict[str, ToolSpec] = {}
        self._function_tools: dict[str, Callable[..., Any]] = {}
        self._schema_tool_names: set[str] = set()
        """The tools that are listed as schemas, and executed by the class's `call_tool` method."""
        if not self.is_agent:
            self._register_tools()
        self.schemas = [tool.schema for tool in self.tools.values()]

        self._tool_error_kinds: set[tuple[str, str]] = set()
        self.limiter = InstanceLimiter(name, settings.max_instances or getattr(cls, "max_instances", None))
        isolated = settings.isolated
        if isolated is None:
            isolated = getattr(cls, "isolated", isolate_agent and self.is_agent)
        self.reward_fork_server = ForkServer(name, settings)
        self.fork_server = self.reward_fork_server if isolated else None
        self.isolated_reward_indices: set[int] = set()

    def record_tool_error(self, tool_name: str, type_name: str) -> bool:
        """Record that `tool_name` raised an exception of type `type_name`. Return whether it is the first time."""
        is_first = (tool_name, type_name) not in self._tool_error_kinds
        self._tool_error_kinds.add((tool_name, type_name))
        return is_first

    def resolve_target(self, instance: Any, target: CallTarget) -> Callable[..., Any]:
        """Return the callable that `target` identifies, bound to `instance` if it is a method."""
        if target.kind == "reward_function":
            return self.reward_functions[target.reward_function_index].function
        if target.kind == "tool" and target.name in self._schema_tool_names:
            call_tool = instance.call_tool
            dispatch = _dispatch_async_tool if inspect.iscoroutinefunction(call_tool) else _dispatch_tool
            return functools.partial(dispatch, call_tool, target.name)
        if target.kind == "tool" and target.name in self._function_tools:
            return self._function_tools[target.name]
        method: Callable[..., Any] = getattr(instance, target.name)
        return method

    def find_ignored_attributes(self, instance: Any) -> list[str]:
        """Return the attributes of `instance` that have no effect, because they are read from the class at start-up."""
        attributes = getattr(instance, "__dict__", {})
        list_names = ["reward_funcs", "reward_weights"] if hasattr(self.cls, "reward_funcs") else ["reward_funcs"]
        ignored = [
            name
            for name in list_names
            if name in attributes and _to_list(attributes[name]) != _to_list(getattr(self.cls, name, []))
        ]
        ignored += [
            name for name in ("respond", "get_reward") if callable(attributes.get(name)) and not hasattr(self.cls, name)
        ]
        instance_tools = [] if self.is_agent else _to_list(attributes.get("tools"))
        if any(name and name not in self.tools for name in map(_get_tool_name, instance_tools)):
            ignored.append("tools")
        return ignored

    def has_hook_parameter(self, hook: str, parameter: str) -> bool:
        return parameter in self._hook_signatures[hook].parameters

    def bind_reset_arguments(self, task: Task) -> dict[str, Any]:
        """Return the keyword arguments of `reset` for `task`, converted to the annotated types.

        If the environment has reward functions, args that `reset` does not accept are left to those functions. An arg
        that is None is omitted unless its parameter accepts None.

        Raises:
            TypeError: If `task.args` does not match the signature of `reset`.
        """
        signature = self._hook_signatures["reset"]
        parameters = signature.parameters
        has_var_keyword = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        arguments = {}
        if "prompt" in parameters or (has_var_keyword and task.prompt and getattr(self.cls, "_accepts_prompt", True)):
            arguments["prompt"] = task.original_prompt
        for name, value in task.args.items():
            parameter = parameters.get(name)
            if parameter is None and has_var_keyword:
                arguments[name] = value
            elif value is None:
                if accepts_none(parameter):
                    arguments[name] = coerce_to_annotation(value, parameter)
            elif parameter is not None or not self.reward_functions:
                arguments[name] = coerce_to_annotation(value, parameter)
        signature.bind(**arguments)
        return arguments

    def _read_reward_functions(self) -> list[RewardFunction]:
        """Pair the class's `reward_funcs` with its `reward_weights`."""
        try:
            functions = list(getattr(self.cls, "reward_funcs", []))
            weights = list(getattr(self.cls, "reward_weights", [1.0] * len(functions)))
        except TypeError as error:
            raise EnvironmentSetupError(self.name, f"reward_funcs and reward_weights must be lists: {error}") from None
        if len(weights) != len(functions):
            reason = f"reward_weights has {len(weights)} items, but reward_funcs has {len(functions)}"
            raise EnvironmentSetupError(self.name, reason)
        return [RewardFunction(function, weight) for function, weight in zip(functions, weights, strict=True)]

    def _validate_options(self) -> None:
        """Check that the constructor accepts `options`, without calling it."""
        try:
            inspect.signature(self.cls).bind(**self.options)
        except (TypeError, ValueError) as error:
            reason = f"options do not match the signature of {self.cls.__name__}.__init__(): {error}"
            raise EnvironmentSetupError(self.name, reason) from None

    def _register_tools(self) -> None:
        """Register the class's public methods, then the functions and schemas in its `tools` attribute."""
        listed_tools = _to_list(getattr(self.cls, "tools", []))
        has_schema_tools = any(isinstance(definition, dict) for definition in listed_tools)
        reserved_names = HOOK_NAMES | {"call_tool"} if has_schema_tools else HOOK_NAMES
        for name in dir(self.cls):
            if name.startswith("_") or name in reserved_names or _is_pydantic_method(self.cls, name):
                continue
            attribute = getattr(self.cls, name, None)
            if inspect.isroutine(attribute):
                self._register_tool(attribute, method_name=name)
        for definition in listed_tools:
            self._register_tool(definition, method_name=None)

    def _register_tool(self, definition: Any, method_name: str | None) -> None:
        """Register a method, a function or an OpenAI schema as a tool."""
        try:
            if method_name:
                tool = create_tool_from_function(method_name, definition, takes_self(self.cls, method_name))
            elif isinstance(definition, dict):
                self._schema_tool_names.add(definition["function"]["name"])
                tool = create_tool_from_schema(definition)
            else:
                self._function_tools[definition.__name__] = definition
                tool = create_tool_from_function(definition.__name__, definition, takes_self=False)
        except Exception as error:
            hint = "; if it is not a tool, start its name with _" if method_name else ""
            label = method_name or _get_tool_name(definition) or reprlib.repr(definition)
            reason = f"cannot derive a tool schema for {label}{hint}. {format_exception(error)}"
            raise EnvironmentSetupError(self.name, reason) from None
        tool_name = tool.schema["function"]["name"]
        if tool_name in self.tools:
            raise EnvironmentSetupError(self.name, f"two tools are named {tool_name!r}")
        self.tools[tool_name] = tool


def _to_list(value: Any) -> list[Any]:
    """Return the items of a list or tuple, and an empty list for any other value."""
    return list(value) if isinstance(value, list | tuple) else []


def _get_tool_name(definition: Any) -> str | None:
    """Return the name of a function or an OpenAI schema, and None for any other value."""
    match definition:
        case {"function": {"name": str(name)}}:
            return name
    return definition.__name__ if inspect.isroutine(definition) else None


def _is_pydantic_method(cls: type, name: str) -> bool:
    """Return whether `name` is one of BaseModel's own methods, or a validator or serializer of the model `cls`."""
    if not issubclass(cls, BaseModel):
        return False
    decorators = cls.__pydantic_decorators__
    validators = {*decorators.field_validators, *decorators.model_validators}
    serializers = {*decorators.field_serializers, *decorators.model_serializers}
    if name in validators or name in serializers:
        return True
    inherited = vars(BaseModel).get(name)
    return inherited is not None and (name.startswith("model_") or inspect.getattr_static(cls, name) is inherited)


def _dispatch_tool(call_tool: Callable[..., Any], name: str, /, **arguments: Any) -> Any:
    return call_tool(name, arguments)


async def _dispatch_async_tool(call_tool: Callable[..., Any], name: str, /, **arguments: Any) -> Any:
    return await call_tool(name, arguments)
