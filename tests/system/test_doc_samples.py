"""Runs the documentation's code, commands, config tables and tasks, with test addresses substituted."""

import asyncio
import contextlib
import itertools
import json
import re
import shlex
import sqlite3
import sys
import tomllib
from pathlib import Path

import httpx
import pytest

from rollout_client import read_groups, write_groups
from rollout_client.trainers.source import TrainerSettings
from rollout_service.settings import load_settings
from rollout_service.testing import ScriptedVllm, tool_call
from tests.support.commands import start_service_process
from tests.support.harness import make_script, start_service
from tests.support.manual import get_code_blocks, run_command
from tests.support.models import SMOLLM, load_smollm
from tests.support.programs import ROOT, require_program
from tests.support.prometheus import run_promtool
from tests.support.scripted_chat_api import API_KEY, run_calculator_script, start_chat_api
from tests.support.servers import MCP_SERVER_COMMAND, OPENENV_PYTHON, SERVERS_DIRECTORY, start_server
from tests.support.trajectories import get_tool_results
from tests.support.viewer import start_viewer

DOCUMENTED_URL = "http://127.0.0.1:8700"
BUILTIN_ENVIRONMENTS_PAGE = "docs/reference/built-in-environments.md"
ENVIRONMENTS_PAGE = "docs/guides/environments.md"
EXPORT_PAGE = "docs/guides/evaluate-and-export.md"
EXTERNAL_ENVIRONMENTS_PAGE = "docs/guides/external-environments.md"
MONITORING_PAGE = "docs/operations/monitoring.md"
TASKS_PAGE = "docs/reference/tasks-and-groups.md"
CALCULATOR_TASK = {"prompt": "2 + 2?", "env": "calculator", "args": {"answer": 4}}
PRIME_COUNT_CODE = "sum(all(n % d for d in range(2, n)) for n in range(2, 1000))"


def find_code_block(page, language, substring):
    """Return the only code block of `page` in `language` that contains `substring`."""
    (block,) = [block for block in get_code_blocks(page, language) if substring in block]
    return block


def load_environment_tables(page, block_index):
    return tomllib.loads(get_code_blocks(page, "toml")[block_index])["env"]


def load_json_block(page, block_index):
    return json.loads(get_code_blocks(page, "json")[block_index])


def collect_field_paths(value, prefix=""):
    """Return the dotted paths of all keys in a JSON value."""
    paths = set()
    if isinstance(value, list):
        for item in value:
            paths |= collect_field_paths(item, prefix)
    elif isinstance(value, dict):
        for name, item in value.items():
            paths |= {prefix + name, *collect_field_paths(item, f"{prefix}{name}.")}
    return paths


async def run_shell(commands):
    return await asyncio.to_thread(run_command, ["sh", "-ec", commands], Path.cwd())


async def populate_first_run(harness):
    """Finish one task in the run that the documentation calls `first`."""
    await harness.http.post("/v1/runs/first/tasks", json={"tasks": [CALCULATOR_TASK]})
    await harness.http.get("/v1/runs/first/groups?wait=30")


@pytest.fixture(autouse=True)
def use_empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def tutorial_files():
    """Write the files of the environment tutorial, whose blocks start with their file name."""
    for block in get_code_blocks(ENVIRONMENTS_PAGE, "python"):
        with Path(re.match(r"# (\w+\.py)", block)[1]).open("a") as file:
            file.write(block)
    Path("shop.csv").write_text(get_code_blocks(ENVIRONMENTS_PAGE, "csv")[0])


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/quickstart.md",
        "docs/reference/python-client.md",
        "docs/guides/async-training.md",
        "docs/guides/context.md",
        "docs/development.md",
    ],
)
async def test_python_samples_run(page, tmp_path):
    code = "\n".join(get_code_blocks(page, "python"))
    assert code
    async with start_service() as harness:
        command = [sys.executable, "-c", code.replace(DOCUMENTED_URL, harness.service.url)]
        await asyncio.to_thread(run_command, command, tmp_path)


async def test_curl_commands_stream_and_acknowledge_a_group():
    require_program("curl")
    commands = find_code_block("docs/quickstart.md", "sh", "curl")
    async with start_service() as harness:
        output = await run_shell(commands.replace(DOCUMENTED_URL, harness.service.url))
    assert "event: group" in output
    assert "event: end" in output
    assert '"acked":1' in output


async def test_tutorial_commands_produce_valid_scored_groups(tutorial_files):
    assert "all invariants hold" in await run_shell(get_code_blocks(ENVIRONMENTS_PAGE, "sh")[0])
    rewards = [trajectory.reward for group in read_groups("shop.jsonl") for trajectory in group.trajectories]
    assert len(rewards) == 8
    assert set(rewards) <= {0, 1}


async def test_tutorial_config_adds_a_weighted_reward_function(tutorial_files):
    tables = load_environment_tables(ENVIRONMENTS_PAGE, 0)
    async with start_service(lambda _: tool_call("buy", item="tea"), model=load_smollm(), env=tables) as harness:
        assert (await harness.run_episode(env="shop", args={"item": "tea"})).reward == 1.1
        assert (await harness.run_episode(env="shop", args={"item": "ham"})).reward == 0.1


async def test_example_task_produces_the_documented_group_fields():
    async with start_service(lambda _: "It is 84.") as harness:
        await harness.client.submit([load_json_block(TASKS_PAGE, 0)])
        await harness.client.pull(wait_s=30)
        (group,) = (await harness.http.get("/v1/runs/test/groups")).json()["groups"]
    assert [trajectory["reward"] for trajectory in group["trajectories"]] == [1] * 8
    assert collect_field_paths(load_json_block(TASKS_PAGE, 1)) <= collect_field_paths(group)


async def test_python_environment_samples_execute_code():
    require_program("bwrap")
    task = load_json_block(BUILTIN_ENVIRONMENTS_PAGE, 0)
    script = make_script(tool_call("python", code=PRIME_COUNT_CODE), r"\boxed{168}")
    async with start_service(script, env=load_environment_tables(BUILTIN_ENVIRONMENTS_PAGE, 0)) as harness:
        for task_fields in (task, task | {"env": "maths"}):
            trajectory = await harness.run_episode(**task_fields)
            assert get_tool_results(trajectory)[0].strip() == "168"
            assert trajectory.reward == 1


async def test_retool_sample_is_rewarded():
    def generate_completion(turn):
        return r"\boxed{168}" if "168" in turn.text else f"<code>{PRIME_COUNT_CODE}</code>"

    require_program("bwrap")
    table = load_environment_tables(BUILTIN_ENVIRONMENTS_PAGE, 0)["maths"] | {"options": {"format": "retool"}}
    async with start_service(generate_completion, env={"maths": table}) as harness:
        assert (await harness.run_episode(**load_json_block(BUILTIN_ENVIRONMENTS_PAGE, 1))).reward == 1


async def test_search_sample_retrieves_a_passage():
    Path("corpus.jsonl").write_text('{"title": "Cairo", "text": "The Nile flows through Cairo."}\n')
    script = make_script(tool_call("search", query="Cairo"), "<answer>Nile</answer>")
    async with start_service(script, env=load_environment_tables(BUILTIN_ENVIRONMENTS_PAGE, 1)) as harness:
        trajectory = await harness.run_episode(**load_json_block(BUILTIN_ENVIRONMENTS_PAGE, 2))
    assert "Nile flows" in get_tool_results(trajectory)[0]
    assert trajectory.reward == 2


async def test_mcp_samples_run_episodes(monkeypatch):
    monkeypatch.setenv("WIKI_KEY", "key")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    Path("notes_server.py").symlink_to(SERVERS_DIRECTORY / "mcp_counter.py")
    Path("rewards.py").write_text(get_code_blocks(EXTERNAL_ENVIRONMENTS_PAGE, "python")[0])
    config_text = get_code_blocks(EXTERNAL_ENVIRONMENTS_PAGE, "toml")[0]
    with start_server(*MCP_SERVER_COMMAND) as server:
        config = tomllib.loads(config_text.replace("http://127.0.0.1:9000", server.url))
        async with start_service(lambda _: "It is 7.", **config) as harness:
            assert (await harness.run_episode(env="notes", args={"answer": 7})).reward == 1
            assert (await harness.run_episode(env="notes", args={"answer": 8})).reward == 0
            assert (await harness.run_group(env="wiki")).tools


async def test_openenv_sample_runs_an_episode():
    config_text = get_code_blocks(EXTERNAL_ENVIRONMENTS_PAGE, "toml")[1]
    with start_server(require_program(OPENENV_PYTHON), SERVERS_DIRECTORY / "openenv_games.py") as server:
        config = tomllib.loads(config_text.replace("http://127.0.0.1:8001", f"{server.url}/guess"))
        async with start_service(make_script(tool_call("step", number=42)), **config) as harness:
            assert (await harness.run_episode(env="game", args={"secret": 42})).stop_reason == "done"


async def test_skyrl_gym_sample_is_rewarded():
    database_directory = Path("data/sql/spider/database/pets_1")
    database_directory.mkdir(parents=True)
    with contextlib.closing(sqlite3.connect(database_directory / "pets_1.sqlite")) as database:
        database.executescript("CREATE TABLE pets (name); INSERT INTO pets VALUES ('Rex')")
    completion = "<think>Count.</think><solution>SELECT count(name) FROM pets</solution>"
    tables = load_environment_tables(EXTERNAL_ENVIRONMENTS_PAGE, 2)
    async with start_service(lambda _: completion, env=tables) as harness:
        assert (await harness.run_episode(**load_json_block(EXTERNAL_ENVIRONMENTS_PAGE, 0))).reward == 1


async def test_trainer_source_sample_builds_a_valid_task():
    namespace = {}
    exec(get_code_blocks("docs/guides/trainers.md", "python")[0], namespace)
    task = namespace["source"].build_task({"prompt": "What is 2 + 2?", "answer": 4}, TrainerSettings({}, {}))
    async with start_service(lambda _: "4") as harness:
        assert (await harness.run_episode(**task)).reward == 1


async def test_chat_api_command_writes_teacher_data():
    Path("tasks.jsonl").write_text('{"prompt": "What is 12 * 7?", "answer": 84}\n')
    commands = find_code_block(EXPORT_PAGE, "sh", "teacher.jsonl")
    async with start_chat_api(run_calculator_script) as api:
        await run_shell(commands.replace("openai+https://api.example.com/v1", api.url).replace("...", API_KEY))
    assert [trajectory.reward for trajectory in next(read_groups("teacher.jsonl")).trajectories] == [1] * 4


async def test_exported_run_trains_with_the_sft_sample():
    async with start_service(lambda _: "4", model=load_smollm()) as harness:
        await populate_first_run(harness)
        write_groups("groups.jsonl", [await harness.run_group(**CALCULATOR_TASK)])
        commands = find_code_block(EXPORT_PAGE, "sh", "rollout export")
        await run_shell(commands.replace(DOCUMENTED_URL, harness.service.url))
    assert Path("sft.parquet").is_file()
    code = find_code_block(EXPORT_PAGE, "python", "SFTTrainer")
    code = code.replace("max_length=None", "max_length=None, max_steps=1, save_strategy='no', use_cpu=True")
    await asyncio.to_thread(exec, code, {})


async def test_status_commands_report_finished_tasks():
    commands = find_code_block(MONITORING_PAGE, "sh", "rollout status").replace("--watch", "")
    async with start_service(lambda _: "4") as harness:
        await populate_first_run(harness)
        await harness.run_group(**CALCULATOR_TASK)
        output = await run_shell(commands.replace("rollout status", f"rollout status --url {harness.service.url}"))
    assert output.count("1 of 1 tasks finished") == 3


async def test_view_command_serves_a_group_file():
    async with start_service(lambda _: "4", model=load_smollm()) as harness:
        write_groups("groups.jsonl", [await harness.run_group(**CALCULATOR_TASK)])
    arguments = shlex.split(find_code_block(MONITORING_PAGE, "sh", "rollout view"))[2:]
    async with start_viewer(*arguments) as process:
        assert httpx.get(f"{process.url}v1/browse/groups").json()["run"]["cursor"] == 1
    assert not process.warnings


async def test_doctor_command_prints_the_model_family():
    assert "json" in await run_shell(find_code_block("docs/reference/templates.md", "sh", "rollout doctor"))


async def test_replica_command_starts_a_service(tmp_path, postgres):
    command = find_code_block("docs/operations/deploying.md", "sh", "rollout serve").splitlines()[1]
    documented_flags = shlex.split(command)[2::2]
    async with ScriptedVllm(load_smollm(), lambda _: "Hi.") as engine:
        options = {"--model": SMOLLM, "--engine": engine.url, "--store": postgres.new_database(), "--host": "127.0.0.1"}
        assert documented_flags == list(options)
        with start_service_process(tmp_path, *itertools.chain.from_iterable(options.items())) as process:
            assert process.poll() is None


def test_settings_samples_load(monkeypatch):
    config_path = Path("rollout.toml")
    config_path.write_text(get_code_blocks("docs/reference/cli-and-settings.md", "toml")[0])
    assignment = shlex.split(find_code_block(MONITORING_PAGE, "sh", "ROLLOUT_NOTIFY"))[1]
    monkeypatch.setenv(*assignment.split("=", 1))
    settings = load_settings(config_path, {})
    assert settings.max_episodes == 512
    assert len(settings.notify) == 2


def test_prometheus_accepts_the_scrape_config():
    Path("alerts.yml").symlink_to(ROOT / "deploy/monitoring/alerts.yml")
    Path("prometheus.yml").write_text(get_code_blocks(MONITORING_PAGE, "yaml")[0])
    run_promtool("check", "config", "prometheus.yml")
