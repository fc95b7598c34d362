"""Runs GRPOTrainer in subprocesses, as users start it: the example script, and a job with two ranks."""

import json
import os
import socket
import subprocess
import sys

from tests.trainers.service_handle import ROOT

ENGINE_KIND = "local"


def test_example_trains_for_three_steps(service):
    example_path = service.copy_example("trl_grpo.py", service.directory)
    example_path.write_text(example_path.read_text().replace("HuggingFaceTB/SmolLM2-135M-Instruct", service.model_path))
    subprocess.run([sys.executable, example_path], cwd=service.directory, check=True)
    assert [(group.env, len(group.trajectories)) for group in service.pop_groups()] == [("calculator", 4)] * 3
    assert service.get_json("policy")["version"] == 2


def test_two_ranks_each_receive_their_half_of_a_group(service, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    variables = os.environ | {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "GLOO_SOCKET_IFNAME": "lo",
        "WORLD_SIZE": "2",
        "LOCAL_WORLD_SIZE": "2",
        "OMP_NUM_THREADS": "1",
    }
    arguments = [service.url, service.model_path, service.weights_root, tmp_path]
    command = [sys.executable, "-m", "tests.trainers.trl_training", *arguments]
    processes = [
        subprocess.Popen(command, cwd=ROOT, env=variables | {"RANK": rank, "LOCAL_RANK": rank}) for rank in ("0", "1")
    ]
    try:
        assert [process.wait(240) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()

    rank_0, rank_1 = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    assert max(rank_0["logprob_errors"] + rank_1["logprob_errors"]) < 1e-3
    steps = zip(service.pop_groups(), rank_0["rewards_by_step"], rank_1["rewards_by_step"], strict=True)
    for group, first_half, second_half in steps:
        assert first_half + second_half == [trajectory.reward for trajectory in group.trajectories]
