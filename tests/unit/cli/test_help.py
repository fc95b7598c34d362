"""The help text of the `rollout` command."""

import typer.main

from rollout_service.cli import app


def test_every_command_and_parameter_has_help_text():
    for name, command in typer.main.get_command(app).commands.items():
        assert command.help.endswith("."), name
        for parameter in command.params:
            assert (parameter.help or "").endswith("."), f"{name} {parameter.name}"
