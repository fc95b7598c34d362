"""The `rollout demo` command."""

from typing import Annotated

from typer import Option


def demo_command(
    model: Annotated[
        str, Option(help="The Hugging Face name or local directory of a chat model.")
    ] = "HuggingFaceTB/SmolLM2-135M-Instruct",
    tasks: Annotated[
        int, Option(min=1, max=1000, help="The number of calculator tasks. Each task runs four episodes.")
    ] = 4,
) -> None:
    """Run example tasks on the embedded engine and print their trajectories. No GPU is required."""
    from .runner import run_demo

    run_demo(model, tasks)
