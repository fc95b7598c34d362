"""Asynchronous GRPO: the service runs the next batch while this script trains on the last. See docs/guides/training.md.

After a crash, run it again with the same options. It resumes from its last finished step.
"""

import argparse
import json
import random
import shutil
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from directory import make_tasks
from prefix_tree import compute_trained_logits
from transformers import AutoModelForCausalLM, PreTrainedModel
from transformers.utils.logging import disable_progress_bar

from rollout_client import Client, Group, Trajectory, pad
from rollout_client.grpo import grpo_loss

PRINTED_METRICS = ("step", "reward", "held_out", "entropy", "approx_kl", "clip_fraction")
OPTIONS_THAT_MAY_CHANGE_ON_RESUME = ("output_directory", "url", "steps")


def parse_options() -> argparse.Namespace:
    """Parse the command line."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument(
        "output_directory", type=Path, help="directory for the weights and state.json, under the service's weights_root"
    )
    parser.add_argument("--url", default="http://127.0.0.1:8700", help="URL of a service that has a weights_root")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="model that the service serves")
    parser.add_argument("--steps", type=int, default=12, help="number of optimizer steps, of one batch each")
    parser.add_argument("--groups", type=int, default=6, help="number of groups (tasks) per batch")
    parser.add_argument("--members", type=int, default=6, help="number of episodes per group")
    parser.add_argument("--lr", type=float, default=2e-5, help="learning rate of Adam")
    parser.add_argument("--temperature", type=float, default=0.7, help="sampling temperature of the training episodes")
    parser.add_argument("--seed", type=int, default=0, help="random seed for the training tasks and their sampling")
    parser.add_argument("--held-out", type=int, default=60, help="number of held-out tasks per evaluation")
    parser.add_argument(
        "--evaluate-every",
        type=int,
        default=6,
        help="number of steps between evaluations, which also run before the first step and after the last",
    )
    parser.add_argument(
        "--shuffle-rewards",
        action="store_true",
        help="shuffle the rewards within each group, as a control experiment that should not learn",
    )
    return parser.parse_args()


def generate_training_tasks(options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """Yield the training tasks. They are the same at every start, because a checkpoint identifies rows by index."""
    rng = random.Random(options.seed)
    for task in make_tasks(options.steps * options.groups, options.seed):
        yield task | {
            "n": options.members,
            "sampling": {"temperature": options.temperature, "seed": rng.getrandbits(31)},
        }


def get_ok_trajectories(groups: list[Group]) -> list[Trajectory]:
    """Return the trajectories of `groups` whose status is `ok`."""
    return [trajectory for group in groups for trajectory in group.trajectories if trajectory.status == "ok"]


def evaluate_policy(options: argparse.Namespace) -> float:
    """Return the success rate on the held-out tasks, with greedy decoding."""
    tasks = [task | {"sampling": {"temperature": 0}} for task in make_tasks(options.held_out, seed=0, held_out=True)]
    # Use a separate run, because `batches` must be the only reader of the training run.
    with Client(options.url, "grpo-held-out") as client:
        client.delete_run()  # Discard the tasks of an interrupted evaluation.
        return sum(trajectory.reward for trajectory in get_ok_trajectories(client.rollout(tasks))) / len(tasks)


def shuffle_rewards(group: Group, rng: random.Random) -> None:
    """Permute the (reward, advantage) pairs among the trajectories of `group`, in place."""
    trajectories = get_ok_trajectories([group])
    scores = rng.sample([(trajectory.reward, trajectory.advantage) for trajectory in trajectories], len(trajectories))
    for trajectory, (reward, advantage) in zip(trajectories, scores, strict=True):
        trajectory.reward = reward
        trajectory.advantage = advantage


def train_step(model: PreTrainedModel, optimizer: torch.optim.Optimizer, groups: list[Group]) -> dict[str, float]:
    """Run one optimizer step on `groups`, and return its metrics."""
    # A group whose rewards are all equal has no gradient, so skip its forward pass.
    groups = [group for group in groups if any(trajectory.advantage for trajectory in get_ok_trajectories([group]))]
    if not groups:
        return {}
    arrays = pad(groups).to_torch(model.device)
    loss_output = grpo_loss(compute_trained_logits(model, arrays), arrays)
    loss_output.loss.backward()
    grad_norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, error_if_nonfinite=True)
    optimizer.step()
    optimizer.zero_grad()
    return loss_output.metrics | {"grad_norm": grad_norm.item()}


def get_step_directory(options: argparse.Namespace, step: int) -> Path:
    """Return the directory for the weights and the optimizer state after `step`."""
    return options.output_directory / f"step-{step}"


def finish_step(
    options: argparse.Namespace,
    client: Client,
    model: PreTrainedModel,
    optimizer: torch.optim.Optimizer,
    state: dict[str, Any],
    record: dict[str, Any],
) -> None:
    """Save and publish the weights, evaluate them if that is due, and append the step's `record` to `state`.

    Replacing state.json commits the step. After a crash before that point, the whole step is repeated from the previous
    step's directory. `Client.publish_weights` would already have deleted that directory, so it is not used here.
    """
    step = record["step"]
    step_directory = get_step_directory(options, step)
    model.save_pretrained(step_directory)
    torch.save(optimizer.state_dict(), step_directory / "optimizer.pt")
    client.resume(step, weights=step_directory.resolve())
    if step % options.evaluate_every == 0 or step == options.steps:
        record["held_out"] = evaluate_policy(options)
    state["history"].append(record)
    save_state(options, state)
    shutil.rmtree(get_step_directory(options, step - 1), ignore_errors=True)
    metrics = [f"{name} {record[name]:.3g}" for name in PRINTED_METRICS if name in record]
    print(time.strftime("%X"), *metrics, sep="  ", flush=True)


def save_state(options: argparse.Namespace, state: dict[str, Any]) -> None:
    """Atomically replace state.json with `state`."""
    temporary_path = options.output_directory / "state.tmp"
    temporary_path.write_text(json.dumps(state))
    temporary_path.replace(options.output_directory / "state.json")


def load_state(options: argparse.Namespace) -> dict[str, Any]:
    """Return the contents of state.json, or an initial state. Exit if it was written with different `options`."""
    recipe = {name: value for name, value in vars(options).items() if name not in OPTIONS_THAT_MAY_CHANGE_ON_RESUME}
    path = options.output_directory / "state.json"
    if not path.exists():
        return {"recipe": recipe, "batches": None, "history": []}
    state = json.loads(path.read_text())
    if state["recipe"] != recipe:
        raise SystemExit(
            f"{options.output_directory} was trained with {state['recipe']}; "
            "pass the same options, or another output_directory"
        )
    return state


def main() -> None:
    """Train until `--steps` steps have finished, starting after the last step in state.json if there is one."""
    options = parse_options()
    disable_progress_bar()
    state = load_state(options)
    is_resuming = bool(state["history"])
    last_step = len(state["history"]) - 1  # Step 0 is the untrained model.
    last_step_directory = get_step_directory(options, last_step)

    model_path = last_step_directory if is_resuming else options.model
    model = AutoModelForCausalLM.from_pretrained(model_path, dtype=torch.float32)
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    model.get_input_embeddings().requires_grad_(False)
    trainable_parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.Adam(trainable_parameters, options.lr, fused=True)

    with Client(options.url, "grpo") as client:
        client.configure(max_staleness=2)
        if is_resuming:
            optimizer.load_state_dict(torch.load(last_step_directory / "optimizer.pt", map_location=model.device))
            # If the service has a later version, this is a rollback, and that version's episodes are not trained on.
            client.resume(last_step, weights=last_step_directory.resolve())
        else:
            finish_step(options, client, model, optimizer, state, {"step": 0})

        tasks = generate_training_tasks(options)
        batches = client.batches(tasks, options.groups, checkpoint=state["batches"], max_outstanding=2 * options.groups)
        for batch in batches:
            record = {
                "step": len(state["history"]),
                "rows": [group.metadata["row_id"] for group in batch.groups],
                "reward": statistics.fmean(trajectory.reward for trajectory in get_ok_trajectories(batch.groups)),
                "dropped": batch.dropped,
            }
            if options.shuffle_rewards:
                for group in batch.groups:
                    shuffle_rewards(group, random.Random(f"{options.seed} {group.metadata['row_id']}"))
            record |= train_step(model, optimizer, batch.groups)
            state["batches"] = batch.checkpoint
            finish_step(options, client, model, optimizer, state, record)


if __name__ == "__main__":
    main()
