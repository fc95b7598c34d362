"""The `rollout` command. Each subcommand imports its implementation lazily, so that `--help` is fast."""

import os
import sys

import typer

from ..errors import SetupError
from ..runtime.process import schedule_exit
from . import check, demo, export, run, serve, status, view
from .options import ServiceOptions, add_service_options

_SETUP_ERROR_EXIT_CODE = 2
_EXIT_TIMEOUT_S = 5

app = typer.Typer(
    help="Run multi-turn RL episodes against an inference engine and collect their exact token trajectories.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


@add_service_options
def doctor_command(options: ServiceOptions) -> None:
    """Check a model's chat template and tokenizer, and any engines given with --engine.

    The exit code is 1 if a check fails.
    """
    from .doctor import run_doctor

    raise typer.Exit(0 if run_doctor(options.load_settings(engine=["vllm"])) else 1)


app.command("serve")(serve.serve_command)
app.command("demo")(demo.demo_command)
app.command("run")(run.run_command)
app.command("status")(status.status_command)
app.command("view")(view.view_command)
app.command("export")(export.export_command)
app.command("doctor")(doctor_command)
app.command("check")(check.check_command)


def main() -> None:
    """Run the command line. A `SetupError` is printed without a traceback and gives exit code 2."""
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # Suppresses the warning that torch is missing.
    exit_code = 1
    try:
        app()
    except SystemExit as system_exit:
        exit_code = system_exit.code if isinstance(system_exit.code, int) else int(system_exit.code is not None)
        raise
    except SetupError as error:
        print(f"rollout: {error}", file=sys.stderr)
        exit_code = _SETUP_ERROR_EXIT_CODE
        sys.exit(exit_code)
    finally:
        sys.stdout.flush()
        schedule_exit(_EXIT_TIMEOUT_S, exit_code)  # An environment's threads can block interpreter shutdown.
