"""The service's settings. An option overrides a `ROLLOUT_*` variable, which overrides the config file."""

import contextlib
import ipaddress
import json
import os
import shlex
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import parse_qs, unquote, urlsplit

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PositiveFloat,
    PositiveInt,
    SecretStr,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_core import ErrorDetails
from pydantic_settings import BaseSettings, EnvSettingsSource, NoDecode, SettingsConfigDict

from .engine_spec import EngineKind, EngineSpec, parse_engine_url, parse_engine_values
from .errors import SetupError


class RewardSettings(BaseModel):
    """One item of an environment's `rewards`: a reward function and its weight."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    function: str
    weight: float = 1.0

    @model_validator(mode="before")
    @classmethod
    def _expand_target(cls, value: Any) -> Any:
        return {"function": value} if isinstance(value, str) else value


class EnvSettings(BaseModel):
    """One `[env.NAME]` table of the config file."""

    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)

    target: str | None = None
    """`FILE.py:Name`, `module:Name`, or the name of an installed environment. The default is the table's name."""
    command: list[str] | None = Field(None, min_length=1)
    """Instead of a target: an agent's program and its arguments, which run once for each episode."""
    options: dict[str, Any] = {}
    """Keyword arguments for the class's constructor."""
    isolated: bool | None = None
    """Run each instance in its own process. The default is the class's `isolated`, or false."""
    max_instances: PositiveInt | None = None
    """The maximum number of live instances. The default is the class's `max_instances`, or no limit."""
    rewards: list[RewardSettings] = []
    """Reward functions, as targets or as `{function = "...", weight = 0.5}`."""

    @model_validator(mode="before")
    @classmethod
    def _expand_target(cls, value: Any) -> Any:
        return {"target": value} if isinstance(value, str) else value


class Settings(BaseSettings):
    """Every setting of the service. The manual's table of settings is generated from these docstrings."""

    model_config = SettingsConfigDict(env_prefix="ROLLOUT_", env_ignore_empty=True, use_attribute_docstrings=True)

    model: str
    """A Hugging Face model name or a directory. It provides the tokenizer, chat template and stop tokens."""
    engine: Annotated[list[EngineSpec], NoDecode]
    """Server URLs; `vllm` to start a server; `local` for the embedded engine; `later`; or `openai+URL`."""
    env: Annotated[dict[str, EnvSettings], NoDecode] = {}
    """Environments, as `NAME=FILE.py:Class` or `NAME=module:Class`. The config file also takes tables."""
    store: str = "sqlite:///rollout.db"
    """The database for tasks and groups: `sqlite:///FILE`, or `postgresql://...` for replicas."""
    host: str = "127.0.0.1"
    """The address to listen on. Any address other than loopback requires `api_key`."""
    port: int = Field(8700, ge=0, le=65535)
    """The port to listen on. 0 selects a free port."""
    api_key: SecretStr | None = Field(None, min_length=1)
    """The key that callers must send as `Authorization: Bearer`."""
    read_key: SecretStr | None = Field(None, min_length=1)
    """A second key that allows only GET requests, for dashboards."""

    chat_template: str | None = None
    """A Jinja file that replaces the model's chat template, or the name of one of the model's templates."""
    family: str | None = None
    """The tool call format in which completions are parsed. By default it is detected from the template."""
    context: Literal["append", "rerender"] = "append"
    """The `context` of tasks that do not set one."""
    divide_by_std: bool = False
    """Divide advantages by the group's sample standard deviation (plus 1e-6)."""

    engine_api_key: SecretStr | None = None
    """The key of vLLM's own `--api-key`, or of a chat API."""
    engine_requests_per_minute: PositiveFloat | None = None
    """The rate limit for requests to a chat API."""
    engine_extra_body: dict[str, Any] = {}
    """Additional fields for each request to a chat API, such as `reasoning_effort`."""
    condenser_engine: Annotated[EngineSpec | None, NoDecode] = None
    """A vLLM URL or `local`, for `"condense": {"method": "model"}`. By default the policy's engines are used."""
    condenser_model: str | None = None
    """The model of `condenser_engine`, if it differs from `model`."""
    vllm_command: Annotated[list[str], NoDecode] = ["vllm", "serve"]
    """The command that `--engine vllm` runs."""
    vllm_args: Annotated[list[str], NoDecode] = []
    """Additional flags for `vllm_command`, such as `--tensor-parallel-size 2`."""
    local_dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """The embedded engine's dtype. `auto` is float32 on a CPU, and the checkpoint's dtype on a GPU."""
    weights_root: Path | None = None
    """The directory under which `resume` may load weights. The engines must see it at the same path."""
    local_batch_size: PositiveInt = 32
    """The maximum number of sequences that the embedded engine decodes at once."""
    local_cache_bytes: PositiveInt = 4 * 2**30
    """The size of the embedded engine's KV cache."""

    max_episodes: PositiveInt = 1024
    """The maximum number of episodes in flight."""
    episodes_per_engine: PositiveInt | None = None
    """A fixed limit of episodes for each engine or rank, instead of admission by KV capacity."""
    max_attempts: PositiveInt = 3
    """The maximum number of attempts of an episode whose environment fails."""
    max_generation_tries: PositiveInt = 6
    """The maximum number of attempts of a generation that a healthy engine fails."""
    generation_timeout_s: PositiveFloat = 3600
    """The timeout of one request to an engine. Exceeding it counts as a failed attempt."""
    close_timeout_s: PositiveFloat = 30
    """How long an episode waits for its environment's `close`."""
    max_stuck_calls: PositiveInt = 256
    """An environment rejects new episodes while this many of its calls are still running after their timeout."""
    drain_s: float = Field(20, ge=0)
    """How long running tasks may continue after SIGTERM, before they are requeued."""
    lease_s: PositiveFloat = 60
    """How long an unresponsive replica keeps its tasks, and can delay a pause."""
    retention_s: float = Field(86400, ge=0)
    """How long a group stays readable after it is acknowledged."""

    max_body_bytes: PositiveInt = 256 * 2**20
    """The maximum size of a request body."""
    max_pending_tasks: PositiveInt = 1_000_000
    """The maximum number of unfinished tasks over all runs."""
    max_unacked_bytes: PositiveInt = 32 * 2**30
    """A run with this many bytes of unacknowledged groups accepts and starts no tasks until the next ack."""

    notify: Annotated[list[SecretStr], NoDecode] = []
    """Apprise URLs that are notified of crashes, engine outages, violations, bursts of failures and stalls."""
    notify_every_s: PositiveFloat = 3600
    """The minimum interval between two notifications about one cause."""
    stall_s: PositiveFloat = 900
    """A run that finishes none of its pending tasks for this long is reported as stalled."""
    log_format: Literal["text", "json"] = "text"
    """`text`, or `json` for one object per line."""

    def uses_engine(self, kind: EngineKind) -> bool:
        """Return whether `engine` has a value of this `kind`."""
        return any(spec.kind is kind for spec in self.engine)

    def get_secrets(self) -> list[str]:
        """Return the keys in these settings, and the passwords in their URLs."""
        keys = [key.get_secret_value() for key in (self.api_key, self.read_key, self.engine_api_key) if key]
        notify_urls = [url.get_secret_value() for url in self.notify]
        engine_urls = [spec.url for spec in (*self.engine, self.condenser_engine) if spec]
        secrets = [*keys, *notify_urls, os.environ.get("PGPASSWORD", "")]
        for url in (self.store, *engine_urls, *notify_urls):
            with contextlib.suppress(ValueError):
                parts = urlsplit(url)
                password = parts.password or ""
                secrets += [password, unquote(password), *parse_qs(parts.query).get("password", [])]
        return secrets

    @field_validator("engine", mode="before")
    @classmethod
    def _parse_engines(cls, value: Any) -> list[EngineSpec]:
        values = value.replace(",", " ").split() if isinstance(value, str) else value
        if not isinstance(values, list | tuple) or not all(isinstance(item, str) for item in values):
            raise ValueError("must be a string or a list of strings")
        return parse_engine_values(list(values))

    @field_validator("condenser_engine", mode="before")
    @classmethod
    def _parse_condenser_engine(cls, value: Any) -> EngineSpec | None:
        if value is None:
            return None
        return EngineSpec(EngineKind.EMBEDDED) if value == "local" else parse_engine_url(str(value))

    @field_validator("engine_extra_body", mode="before")
    @classmethod
    def _parse_json(cls, value: Any) -> Any:
        return json.loads(value) if isinstance(value, str) else value

    @field_validator("vllm_command", "vllm_args", "notify", mode="before")
    @classmethod
    def _split_words(cls, value: Any) -> Any:
        return shlex.split(value) if isinstance(value, str) else value

    @model_validator(mode="after")
    def _check_condenser(self) -> Self:
        if self.condenser_model and not self.condenser_engine:
            raise ValueError("condenser_model needs condenser_engine")
        return self

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        if self.api_key is None and not is_loopback(self.host):
            raise ValueError(f"listening on {self.host!r} needs a key: set --api-key or ROLLOUT_API_KEY")
        if self.read_key and self.api_key in (None, self.read_key):
            raise ValueError("read_key needs an api_key that differs from it")
        return self


def is_loopback(host: str) -> bool:
    """Return whether `host`, a name or an IP address, is this machine's loopback interface."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def load_settings(config: Path | None, options: dict[str, Any], defaults: dict[str, Any] | None = None) -> Settings:
    """Merge `defaults`, the TOML file `config`, the `ROLLOUT_*` variables and `options`; later ones take precedence."""
    try:
        file_values = tomllib.loads(config.read_text(encoding="utf-8-sig")) if config else {}
    except (OSError, ValueError) as error:
        raise SetupError(f"cannot read the config file {config}: {error}") from None
    variables = EnvSettingsSource(Settings)()
    if str(variables.get("port")).startswith("tcp://"):  # Kubernetes sets ROLLOUT_PORT for a Service named `rollout`.
        del variables["port"]
    layers = [{"port": Settings.model_fields["port"].default}, defaults or {}, file_values, variables, options]
    merged = {name: value for layer in layers for name, value in layer.items()}
    # Environments are merged by name, so that an option does not hide those of the file.
    merged["env"] = {name: env for layer in layers for name, env in _parse_environments(layer.get("env", {})).items()}
    try:
        return Settings(**merged)
    except ValidationError as error:
        raise SetupError("; ".join(map(_format_error, error.errors(include_input=False)))) from None


def _parse_environments(value: Any) -> dict[str, Any]:
    if isinstance(value, dict):
        return value
    pairs = value.split(",") if isinstance(value, str) else value
    if not (isinstance(pairs, list) and all(isinstance(pair, str) and "=" in pair for pair in pairs)):
        raise SetupError("--env: write it as NAME=FILE.py:Class or NAME=module:Class")
    return dict(pair.strip().split("=", 1) for pair in pairs)


def _format_error(details: ErrorDetails) -> str:
    name = ".".join(map(str, details["loc"]))
    if details["type"] == "missing" and len(details["loc"]) == 1:
        return f"--{name} is required. {Settings.model_fields[name].description}".rstrip(".")
    text = "no such setting" if details["type"] == "extra_forbidden" else details["msg"].removeprefix("Value error, ")
    return f"{name}: {text}" if name else text
