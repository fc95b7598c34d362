"""The options shared by all commands that load the service's settings."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from ..errors import SetupError

if TYPE_CHECKING:
    from ..settings import Settings

API_KEY_HELP = (
    "The API key of the service. Prefer the variable ROLLOUT_API_KEY, because other users can read a command line."
)


def _make_option(description: str, **kwargs: Any) -> Any:
    return Option(help=description, rich_help_panel="Service settings", **kwargs)


_SERVICE_OPTIONS: dict[str, Any] = {
    "model": Annotated[
        str | None,
        _make_option(
            "The Hugging Face name or local directory of the model. It provides the tokenizer, the chat template "
            "and the stop tokens."
        ),
    ],
    "engine": Annotated[
        list[str] | None,
        _make_option(
            "The inference engine. Pass the URL of a vLLM server (repeatable), `vllm` to start one, `local` for the "
            "embedded engine, `later` to add engines at run time, or openai+URL for a chat API."
        ),
    ],
    "env": Annotated[
        list[str] | None,
        _make_option("Register an environment as NAME=FILE.py:Class or NAME=module:Class (repeatable)."),
    ],
    "store": Annotated[
        str | None,
        _make_option(
            "The URL of the SQLite or PostgreSQL database that stores tasks and groups.",
            show_default="sqlite:///rollout.db",
        ),
    ],
    "host": Annotated[
        str | None,
        _make_option(
            "The address to listen on. Any address other than loopback requires --api-key.", show_default="127.0.0.1"
        ),
    ],
    "port": Annotated[
        int | None, _make_option("The TCP port to listen on. Pass 0 to use any free port.", show_default="8700")
    ],
    "api_key": Annotated[str | None, _make_option(API_KEY_HELP)],
    "chat_template": Annotated[str | None, _make_option("A Jinja file that replaces the model's chat template.")],
    "family": Annotated[
        str | None,
        _make_option(
            "The model family, which determines how tool calls are parsed from completions.",
            show_default="detected from the template",
        ),
    ],
    "context": Annotated[
        str | None,
        _make_option(
            "How each turn's prompt is built in tasks that do not set `context`. `append` extends the tokens of the "
            "previous turn, and `rerender` applies the chat template to the whole conversation again.",
            show_default="append",
        ),
    ],
    "config": Annotated[
        Path | None,
        _make_option("A TOML file of settings. Command-line options override it.", envvar="ROLLOUT_CONFIG"),
    ],
    "set": Annotated[
        list[str] | None, _make_option("Set any other setting as NAME=VALUE, such as drain_s=10 (repeatable).")
    ],
}


@dataclass
class ServiceOptions:
    """The service options that the user passed on the command line, by parameter name."""

    provided: dict[str, Any]

    def load_settings(self, **defaults: Any) -> "Settings":
        """Load the settings from these options, the environment variables, the config file and `defaults`."""
        from ..settings import load_settings

        provided = dict(self.provided)
        config_path = provided.pop("config", None)
        overrides = {}
        for assignment in provided.pop("set", []):
            name, separator, value = assignment.partition("=")
            if not separator:
                raise SetupError("--set takes NAME=VALUE")  # The value is omitted because it may be a secret.
            overrides[name.replace("-", "_")] = value
        return load_settings(config_path, overrides | provided, defaults)


def add_service_options(command: Callable[..., None]) -> Callable[..., None]:
    """Expose the service options on `command`, which receives their values in its `options` parameter."""

    @functools.wraps(command)
    def invoke_command(**arguments: Any) -> None:
        values = {name: arguments.pop(name) for name in _SERVICE_OPTIONS}
        provided = {name: value for name, value in values.items() if value not in (None, [])}
        command(options=ServiceOptions(provided), **arguments)

    parameters = [parameter for name, parameter in inspect.signature(command).parameters.items() if name != "options"]
    parameters += [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        for name, annotation in _SERVICE_OPTIONS.items()
    ]
    invoke_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    invoke_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return invoke_command
