"""The directories behind `publish_weights`: one for each version, which is deleted once no policy needs it."""

import contextlib
import re
import secrets
import shutil
from collections.abc import Iterable, Iterator
from os import PathLike
from pathlib import Path, PurePath
from typing import Protocol

from .errors import ServiceError
from .types import PolicyInfo


class SavableModel(Protocol):
    """A transformers model, which saves its full weights, or a PEFT model, which saves its adapter."""

    def save_pretrained(self, save_directory: str, /) -> object: ...


def save_model(model: SavableModel, parent: str | PathLike[str], policy_name: str, version: int) -> Path:
    """Save `model` to a new directory under `parent`, so that no directory that an engine may load is overwritten."""
    directory = Path(parent).resolve() / f"{policy_name}-v{version}-{secrets.token_hex(4)}"
    directory.mkdir(parents=True)
    model.save_pretrained(str(directory))
    # safetensors ignores the umask and creates files with mode 0600, but the service may run as another user.
    for file in directory.glob("*.safetensors"):
        file.chmod(directory.stat().st_mode & 0o666)
    return directory


@contextlib.contextmanager
def delete_if_rejected(directory: Path) -> Iterator[Path]:
    """Yield `directory`, and delete it if the service rejects it as invalid. After other errors it may be in use."""
    try:
        yield directory
    except ServiceError as error:
        if error.code == "invalid":
            shutil.rmtree(directory, ignore_errors=True)
        raise


def delete_unused_directories(parent: str | PathLike[str], policy_name: str, policies: Iterable[PolicyInfo]) -> None:
    """Delete the directories that `save_model` made for `policy_name`, except those that one of `policies` uses."""
    used_names = {PurePath(path).name for policy in policies for path in (policy.weights, policy.base_weights) if path}
    pattern = re.compile(rf"{re.escape(policy_name)}-v[0-9]+-[0-9a-f]{{8}}")
    for directory in Path(parent).iterdir():
        if pattern.fullmatch(directory.name) and directory.name not in used_names:
            shutil.rmtree(directory, ignore_errors=True)
