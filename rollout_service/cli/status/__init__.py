"""The `rollout status` command."""

from typing import Annotated

from typer import Argument, Option

from ..options import API_KEY_HELP


def status_command(
    run: Annotated[
        str | None, Argument(help="The name of the run to show.", show_default="up to four runs, active ones first")
    ] = None,
    url: Annotated[str, Option(help="The base URL of the service.")] = "http://127.0.0.1:8700",
    api_key: Annotated[str | None, Option(help=API_KEY_HELP, envvar="ROLLOUT_API_KEY")] = None,
    watch: Annotated[bool, Option("--watch", help="Refresh the statistics until you press Ctrl+C.")] = False,
    interval: Annotated[
        float, Option(min=0.1, max=3600, help="The number of seconds between refreshes with --watch.")
    ] = 2.0,
) -> None:
    """Show the policy version, engine health and run statistics of a running service."""
    from .report import show_status

    show_status(url, api_key, run, interval if watch else None)
