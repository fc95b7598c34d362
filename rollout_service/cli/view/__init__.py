"""The `rollout view` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ...errors import SetupError


def view_command(
    file: Annotated[
        Path, Argument(exists=True, dir_okay=False, help="The group file to open. It has one JSON group per line.")
    ],
    model: Annotated[
        str | None,
        Option(
            help="The Hugging Face name or local directory of the model whose tokenizer decodes the tokens. "
            "Without it, tokens are shown as ids."
        ),
    ] = None,
    chat_template: Annotated[
        str | None,
        Option(help="The Jinja file that replaced the model's chat template when the groups were generated."),
    ] = None,
    port: Annotated[
        int, Option(min=0, max=65535, help="The TCP port to listen on at 127.0.0.1.", show_default="any free port")
    ] = 0,
    browser: Annotated[bool, Option(help="Open the viewer in a web browser if a desktop is available.")] = True,
) -> None:
    """Open a group file in the web viewer. No engine is required, and the file is not modified."""
    from .server import serve_viewer

    if chat_template and not model:
        raise SetupError("--chat-template needs --model")
    serve_viewer(file, model, chat_template, port, browser)
