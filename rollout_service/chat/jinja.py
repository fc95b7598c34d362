"""The sandboxed Jinja environment that chat templates are written for.

It has the tags, filters and globals of transformers' environment. Importing transformers itself would cost a second of
CPU time, and some of its versions would import torch too. A test compares the two on every stock template.
"""

import functools
import json
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, LoopControlExtension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace


class _GenerationTag(Extension):
    """Renders the body of `{% generation %}` unchanged. Templates use the tag to mark assistant tokens for SFT."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        parser.stream.skip()
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class _PublicNamespace(Namespace):
    """A `namespace` without underscore attributes, with which a template could override Python's special methods."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"the namespace attribute {name!r} must not start with an underscore")
        super().__setitem__(name, value)


class _DictFactory:
    """Replaces the `dict` global, whose unbound methods would let a template mutate its inputs."""

    fromkeys = staticmethod(dict.fromkeys)

    def __call__(self, /, *args: Any, **kwargs: Any) -> dict[Any, Any]:
        return dict(*args, **kwargs)


def _raise_template_error(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _dump_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Serialize `value`. Unlike Jinja's own `tojson`, this keeps the key order and does not escape HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


@functools.cache
def compile_template(source: str) -> jinja2.Template:
    """Compile the chat template `source`. The caller passes `strftime_now` as a variable of each render."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, LoopControlExtension]
    )
    environment.filters["tojson"] = _dump_json
    environment.globals.update(raise_exception=_raise_template_error, namespace=_PublicNamespace, dict=_DictFactory())
    return environment.from_string(source)
