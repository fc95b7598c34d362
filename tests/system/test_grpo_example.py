"""Tests the training guides, and the tasks, environment, forward pass and crash recovery of examples/grpo."""

import asyncio
import itertools
import json
import re
import runpy
import shlex
import signal
import sys

import pytest
import torch

from rollout_client import AsyncClient, pad
from rollout_client.grpo import before_trained
from rollout_service.testing import ScriptedVllm, tool_call
from tests.support.group_builders import GROUPS
from tests.support.harness import start_service
from tests.support.manual import get_code_blocks, run_command
from tests.support.models import SMOLLM, load_smollm
from tests.support.programs import ROOT
from tests.support.small_models import make_small_model

EXAMPLE_DIRECTORY = ROOT / "examples/grpo"
DIRECTORY_MODULE = runpy.run_path(str(EXAMPLE_DIRECTORY / "directory.py"))
Directory = DIRECTORY_MODULE["Directory"]
make_tasks = DIRECTORY_MODULE["make_tasks"]


def test_held_out_tasks_share_no_name_or_value_with_training_tasks():
    def collect_names_and_values(held_out):
        tasks = make_tasks(2000, seed=1, held_out=held_out)
        return {text for task in tasks for text in (task["args"]["person"], *task["args"]["record"])}

    training_texts = collect_names_and_values(held_out=False)
    held_out_texts = collect_names_and_values(held_out=True)
    assert len(training_texts) == 70
    assert len(held_out_texts) == 35
    assert training_texts & held_out_texts == set()


@pytest.mark.parametrize(
    ("person", "final_message", "expected_reward"),
    [("Ann", "Rome", 1), ("Ann", "It is rome.", 1), ("Ann", "cat", 0), ("Ann", "Rome, cat", 0), ("Zoe", "Rome", 0)],
)
async def test_reward_requires_a_lookup_and_only_the_correct_value(person, final_message, expected_reward):
    environment = Directory()
    await environment.reset("Ann", ["pet: cat", "city: Rome", "job: chef"], "Rome")
    assert ("Rome" in await environment.find(person)) == (person == "Ann")
    await environment.respond(final_message)
    assert await environment.get_reward() == expected_reward


def test_prefix_tree_gives_the_logits_and_gradients_of_a_plain_forward_pass():
    compute_trained_logits = runpy.run_path(str(EXAMPLE_DIRECTORY / "prefix_tree.py"))["compute_trained_logits"]
    model = make_small_model()
    arrays = pad([*GROUPS, GROUPS[0]]).to_torch()
    tree_logits = compute_trained_logits(model, arrays)
    plain_logits = before_trained(model(input_ids=arrays.token_ids).logits, arrays)
    torch.testing.assert_close(tree_logits, plain_logits, atol=1e-4, rtol=1e-4)
    tree_gradients = torch.autograd.grad(tree_logits.square().mean(), model.parameters())
    plain_gradients = torch.autograd.grad(plain_logits.square().mean(), model.parameters())
    torch.testing.assert_close(tree_gradients, plain_gradients, atol=1e-4, rtol=1e-3)


async def test_trainer_that_is_killed_and_restarted_trains_on_each_group_once(tmp_path):
    model_directory = tmp_path / "model"
    output_directory = tmp_path / "output"
    make_small_model().save_pretrained(model_directory)
    held_out_person = make_tasks(1, seed=0, held_out=True)[0]["args"]["person"]
    answers_by_prompt = {}
    evaluation_indices = itertools.count()

    async def script(turn):
        person, text_after_person = re.split(r"What is (\w+)'s", turn.text)[-2:]
        if "<tool_call>" not in text_after_person:
            # Kill the trainer in step 2's evaluation, when its weights are published but the step is not committed.
            if person == held_out_person and next(evaluation_indices) == 1:
                trainer.kill()
            return tool_call("find", person=person)
        # Cycle through the record's values, so that one of a group's three episodes is correct.
        values = re.findall(r": (\w+)", text_after_person)
        return next(answers_by_prompt.setdefault(turn.text, itertools.cycle(values)))

    def read_history():
        return json.loads((output_directory / "state.json").read_text())["history"]

    async with (
        ScriptedVllm(load_smollm(), script, dev_mode=True) as engine,
        start_service(
            envs={"directory": Directory}, model=load_smollm(), engine=engine, weights_root=tmp_path
        ) as harness,
        AsyncClient(harness.service.url) as client,
    ):
        options = "--steps 4 --groups 2 --members 3 --held-out 1 --evaluate-every 2 --temperature 1"
        command = [sys.executable, EXAMPLE_DIRECTORY / "train.py", output_directory, *options.split()]
        command += ["--model", model_directory, "--url", harness.service.url]
        trainer = await asyncio.create_subprocess_exec(*command)
        assert await trainer.wait() == -signal.SIGKILL
        assert [record["step"] for record in read_history()] == [0, 1]
        assert (await client.policy()).version == 2
        trainer = await asyncio.create_subprocess_exec(*command)
        assert await trainer.wait() == 0
        assert (await client.policy()).version == 4
        assert engine.weights.loads == [f"step-{step}" for step in (0, 1, 2, 1, 2, 3, 4)]

    history = read_history()
    assert sorted(row for record in history[1:] for row in record["rows"]) == [f"row-{index}" for index in range(8)]
    assert [record["step"] for record in history if "held_out" in record] == [0, 2, 4]
    optimizer_state = torch.load(output_directory / "step-4/optimizer.pt")["state"]
    assert {parameter_state["step"].item() for parameter_state in optimizer_state.values()} == {4}
    assert sorted(path.name for path in output_directory.iterdir()) == ["state.json", "step-4"]


async def test_vllm_tutorial_publishes_a_version_after_each_step(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = "docs/guides/train-with-vllm.md"
    _, serve_command, train_command = map(shlex.split, get_code_blocks(page, "sh"))
    (weights_root,) = [word.removeprefix("weights_root=") for word in serve_command if word.startswith("weights_root=")]
    environment_name, environment_target = serve_command[serve_command.index("--env") + 1].split("=")
    make_small_model().save_pretrained(tmp_path / "model")
    suffixes = itertools.cycle([".", " it is, yes."])  # The rewards are 1 and 1/4.

    def script(turn):
        return re.search(r"lives in (\w+)", turn.text)[1] + next(suffixes)

    environment_code, trainer_code = get_code_blocks(page, "python")
    (tmp_path / "concise.py").write_text(environment_code)
    settings = {"env": {environment_name: environment_target}, "weights_root": weights_root}
    async with (
        ScriptedVllm(load_smollm(), script, dev_mode=True) as engine,
        start_service(model=load_smollm(), engine=engine, **settings) as harness,
    ):
        trainer_code = trainer_code.replace("http://127.0.0.1:8700", harness.service.url).replace(SMOLLM, "model")
        trainer_code = re.sub(r"(?m)^(STEP_COUNT|GROUPS_PER_STEP) = \d+", r"\1 = 2", trainer_code)
        (tmp_path / "train.py").write_text(trainer_code)
        output = await asyncio.to_thread(run_command, train_command, tmp_path)
        policy = await harness.client.policy()
        assert (policy.version, policy.weights) == (2, engine.weights.base)
    rewards = [float(reward) for reward in re.findall(r"step \d: reward (.*)", output)]
    assert len(rewards) == 2
    assert all(0.25 <= reward <= 1 for reward in rewards)
    assert [path.name for path in (tmp_path / weights_root).iterdir()] == [policy.weights]


async def test_python_samples_of_the_training_guide_run(capsys):
    code = "\n".join(get_code_blocks("docs/guides/training.md", "python")).replace('"n": 4', '"n": 1')
    async with start_service(model=load_smollm()) as harness:
        await asyncio.to_thread(exec, code.replace("http://127.0.0.1:8700", harness.service.url), {})
    assert "'approx_kl'" in capsys.readouterr().out
