"""An agent loop for verl. Put this file on the workers' PYTHONPATH.

rollout serve --model Qwen/Qwen3-0.6B --engine later
echo '[{name: service, _target_: verl_loop.CalculatorAgentLoop}]' > loops.yaml
manager=rollout_client.trainers.verl_manager.ServiceAgentLoopManager
python -m verl.trainer.main_ppo actor_rollout_ref.rollout.agent.agent_loop_config_path=loops.yaml \
    actor_rollout_ref.rollout.agent.default_agent_loop=service \
    +actor_rollout_ref.rollout.agent.agent_loop_manager_class=$manager \
    actor_rollout_ref.rollout.disable_log_stats=False ...
"""

from rollout_client.trainers import Source
from rollout_client.trainers.verl import ServiceAgentLoop


def make_task(row):
    """Return the task fields for the verl dataset row `row`."""
    return {"env": "calculator", "args": {"answer": row["reward_model"]["ground_truth"]}}


class CalculatorAgentLoop(ServiceAgentLoop):
    """Runs each dataset row in the service's calculator environment."""

    source = Source("http://127.0.0.1:8700", make_task)
