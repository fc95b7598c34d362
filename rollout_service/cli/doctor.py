"""The `rollout doctor` command, which runs the service's start-up checks and prints their results."""

import asyncio
from collections.abc import Iterator

from ..chat import ChatModel
from ..chat.bridge_check import BRIDGE_MISMATCH_HINT, find_bridge_mismatch
from ..chat.template import TemplateContext, make_probe_tool, make_tool_result, make_user_message
from ..engine_spec import EngineKind
from ..engines.factory import create_engine
from ..engines.protocol import Engine, EngineError
from ..engines.server_checks import UpdateSupport
from ..engines.sglang.client import SglangEngine
from ..engines.vllm.client import VllmEngine
from ..errors import EpisodeError, SetupError
from ..settings import Settings


def run_doctor(settings: Settings) -> bool:
    """Check the model and engines in `settings`. Return whether `rollout serve` would start and become ready."""
    if settings.uses_engine(EngineKind.CHAT_API):
        raise SetupError("a chat API has no template or tokenizer to check; test it with `rollout run --limit 1`")
    model = ChatModel.load(settings.model, settings.chat_template, settings.family)
    for label, text in _describe_model(model):
        _print_row(label, text)
    mismatch = find_bridge_mismatch(model)
    if mismatch:
        _print_row("PROBLEM" if settings.context == "append" else "bridges", f"{mismatch}\n{BRIDGE_MISMATCH_HINT}")
    else:
        _print_row("bridges", "match the template's full render, as text and as token ids")
    is_template_usable = not mismatch or settings.context == "rerender"
    if not settings.engine or settings.uses_engine(EngineKind.SUPERVISED_VLLM):
        _print_row("engine", "not checked; pass --engine URL")
        return is_template_usable
    results = [asyncio.run(_check_engine(create_engine(spec, settings, model.tokenizer))) for spec in settings.engine]
    if not settings.weights_root:
        _print_row("weights", "the service loads checkpoints and adapters only if weights_root is set")
    return is_template_usable and all(results)


def _describe_model(model: ChatModel) -> Iterator[tuple[str, str]]:
    """Yield the label and text of each report row about `model`."""
    yield "fingerprint", model.fingerprint
    if model.response_template_parser:
        yield "family", "the model's own response template"
    else:
        yield "family", getattr(model.tool_call_format, "name", "unknown")
    stop_tokens = [f"{model.tokenizer.decode([token_id])} ({token_id})" for token_id in sorted(model.stop_ids)]
    yield "stop tokens", ", ".join(stop_tokens)
    tool_support_error = model.get_tool_support_error()
    yield "tools", f"not supported: {tool_support_error}" if tool_support_error else "supported"
    yield from _render_sample_bridges(model)
    for description in _list_template_quirks(model) or ["has no known quirks"]:
        yield "template", description


def _render_sample_bridges(model: ChatModel) -> Iterator[tuple[str, str]]:
    """Yield the bridges around a user message and a tool result, or the errors from rendering them."""
    messages = {"user bridge": make_user_message("REPLY")}
    tools = []
    if model.template.capabilities.renders_tool_results:
        messages["tool bridge"] = make_tool_result("RESULT")
        tools.append(make_probe_tool())
    for label, message in messages.items():
        try:
            yield label, repr(model.bridge_builder.render([], False, [message], TemplateContext(tools)))
        except EpisodeError as error:
            yield label, str(error)


def _list_template_quirks(model: ChatModel) -> list[str]:
    """Describe what the chat template of `model` drops or rewrites, and how the service handles it."""
    capabilities = model.template.capabilities
    quirks = []
    if not capabilities.renders_earlier_reasoning:
        quirks.append("drops earlier reasoning: `append` keeps it, `rerender` starts a segment")
    if not capabilities.renders_tool_schemas:
        quirks.append("drops tool schemas: they are written into the system message")
    if not capabilities.renders_tool_calls:
        quirks.append("drops tool calls: they are written into the assistant's text")
    if not capabilities.renders_system_message:
        quirks.append("drops the system message: it is prepended to the first user message")
    if capabilities.renders_tool_results and not capabilities.supports_parallel_tool_calls:
        quirks.append("supports only one tool call per turn")
    if model.bridge_builder.content_transform is str.strip:
        quirks.append("strips whitespace around tool results")
    if "strftime_now" in model.template.source:
        quirks.append("prints the date: it is fixed for each group")
    return quirks


async def _check_engine(engine: Engine) -> bool:
    """Connect to `engine`, print its properties, and return whether it is reachable and compatible."""
    try:
        info = await engine.connect()
        update_support = await _fetch_update_support(engine)
    except (EngineError, SetupError) as error:
        _print_row("PROBLEM", str(error) if isinstance(error, SetupError) else f"{engine.name} is not up: {error}")
        return False
    finally:
        await engine.disconnect()
    _print_row(
        "engine", f"{engine.name} serves {info.model}, with this tokenizer and a context of {info.context_length}"
    )
    cache_tokens = sum(cache.block_count * (cache.block_tokens or 0) for cache in info.caches)
    if cache_tokens:
        _print_row("KV cache", f"{cache_tokens} tokens")
    elif not info.caches:
        _print_row("KV cache", "not reported, so the engine gets a fixed number of episodes")
    hint = "; any temperature but 0 or 1, and truncation, need vLLM's --logprobs-mode processed_logprobs"
    _print_row("logprobs", " and ".join(sorted(info.logprob_modes)) + (hint if info.logprob_modes == {"raw"} else ""))
    for label, action, problem in (
        ("checkpoints", "loaded", update_support.checkpoint_problem),
        ("adapters", "loaded", update_support.adapter_problem),
        ("restarts", "detected", update_support.restart_detection_problem),
    ):
        _print_row(label, f"cannot be {action}: {problem}" if problem else f"can be {action}")
    return True


async def _fetch_update_support(engine: Engine) -> UpdateSupport:
    if isinstance(engine, VllmEngine | SglangEngine):
        return await engine.fetch_update_support()
    return UpdateSupport(adapter_problem="the embedded engine serves only full weights")


def _print_row(label: str, text: str) -> None:
    print(f"{label:12} {text}".replace("\n", "\n" + " " * 13))
