"""Loads a model's tokenizer exactly as `AutoTokenizer` does, without importing transformers or torch.

`AutoTokenizer` imports torch wherever torch is installed, which costs seconds of CPU time and hundreds of MB. It cannot
be bypassed, because many tokenizer classes rebuild their backend instead of using tokenizer.json as it is. So it runs
in a subprocess in which torch is hidden, and the result is cached on disk until the model's files or a library change.
"""

import contextlib
import hashlib
import importlib.metadata
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import msgspec
import tokenizers

from ..errors import SetupError, format_exception, redact_secrets

_LOADER_SCRIPT = Path(__file__).with_name("loader_main.py")
_MAX_CACHE_ENTRIES = 16
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth")
_LOADER_PACKAGES = ("transformers", "tokenizers", "sentencepiece", "tiktoken", "protobuf", "mistral-common")
"""The packages whose presence or version can change what `AutoTokenizer` returns."""


class PretrainedTokenizer(msgspec.Struct):
    """The parts of an `AutoTokenizer` that the service uses, and the model's EOS ids."""

    backend_json: str
    encode_special_tokens: bool
    """The one setting of the backend that `backend_json` does not hold."""
    special_tokens: dict[str, Any]
    stop_ids: list[int]
    chat_template: str | dict[str, str] | None
    response_template: dict[str, Any] | None

    def build_backend(self) -> tokenizers.Tokenizer:
        """Deserialize the backend tokenizer."""
        backend = tokenizers.Tokenizer.from_str(self.backend_json)
        backend.encode_special_tokens = self.encode_special_tokens
        return backend


class _LoaderOutput(msgspec.Struct):
    """The output of the subprocess: either `tokenizer` or `error`."""

    tokenizer: PretrainedTokenizer | None = None
    error: str = ""
    is_import_error: bool = False


def load_pretrained_tokenizer(model_name: str) -> PretrainedTokenizer:
    """Load the tokenizer of `model_name`, a local directory or a Hugging Face Hub id. Raise SetupError on failure."""
    cache_path = _get_cache_path(model_name)
    if cache_path is not None:
        with contextlib.suppress(OSError, ValueError):
            return msgspec.json.decode(cache_path.read_bytes(), type=PretrainedTokenizer)
    output = _run_loader(model_name)
    if output.is_import_error:  # A model's custom tokenizer code may need torch.
        output = _run_loader(model_name, "--allow-torch")
    if output.tokenizer is None:
        raise SetupError(f"--model: cannot load a tokenizer from {model_name!r}. {redact_secrets(output.error)}")
    # The path differs if the files changed during the load.
    if cache_path is not None and cache_path == _get_cache_path(model_name):
        with contextlib.suppress(OSError):  # The cache is optional: the file system may be read-only.
            _write_cache_entry(cache_path, output.tokenizer)
    return output.tokenizer


def _run_loader(model_name: str, *flags: str) -> _LoaderOutput:
    """Run the loader script. It inherits the standard streams, for transformers' warnings and prompts."""
    # Otherwise transformers warns that torch is missing, and numpy starts a BLAS thread for each core.
    variables = {**os.environ, "TRANSFORMERS_NO_ADVISORY_WARNINGS": "1", "OPENBLAS_NUM_THREADS": "1"}
    try:
        with tempfile.TemporaryFile() as output_file:
            command = [sys.executable, "-P", str(_LOADER_SCRIPT), model_name, str(output_file.fileno()), *flags]
            exit_code = subprocess.run(command, env=variables, pass_fds=[output_file.fileno()], check=False).returncode
            if exit_code != 0:
                return _LoaderOutput(error=f"The loader process exited with code {exit_code}")
            output_file.seek(0)
            return msgspec.json.decode(output_file.read(), type=_LoaderOutput)
    except (OSError, ValueError) as error:
        return _LoaderOutput(error=format_exception(error))


def _get_cache_path(model_name: str) -> Path | None:
    """Return the cache file for the current state of the model's files, or None if they cannot be located."""
    try:
        key = [
            model_name,  # transformers selects some tokenizer classes by the model's name.
            _list_file_versions(_resolve_model_directory(model_name)),
            [_get_package_version(package) for package in _LOADER_PACKAGES],
            _LOADER_SCRIPT.read_bytes(),
        ]
        cache_home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    except Exception:  # If the model itself is at fault, the loader reports it.
        return None
    return cache_home / "rollout-service" / "tokenizers" / f"{hashlib.sha256(repr(key).encode()).hexdigest()}.json"


def _resolve_model_directory(model_name: str) -> Path:
    """Return `model_name` if it is a directory, otherwise the local snapshot of its current Hub revision."""
    if Path(model_name).is_dir():
        return Path(model_name)
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(model_name, "tokenizer_config.json")).parent


def _list_file_versions(directory: Path) -> list[tuple[str, int, int, int]]:
    """Return the absolute path, size and timestamps of each file in `directory` that a tokenizer could read."""
    versions = []
    for path in sorted([*directory.iterdir(), *directory.glob("additional_chat_templates/*")]):
        if path.is_file() and path.suffix not in _WEIGHT_SUFFIXES:
            status = path.stat()
            versions.append((str(path.absolute()), status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return versions


def _get_package_version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _write_cache_entry(cache_path: Path, tokenizer: PretrainedTokenizer) -> None:
    """Write `cache_path` atomically, and delete the oldest entries beyond `_MAX_CACHE_ENTRIES`."""
    directory = cache_path.parent
    directory.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=directory, delete=False) as temporary_file:
        temporary_file.write(msgspec.json.encode(tokenizer))
    Path(temporary_file.name).replace(cache_path)
    entries = sorted(directory.iterdir(), key=lambda path: path.stat().st_mtime_ns)
    for path in entries[:-_MAX_CACHE_ENTRIES]:
        path.unlink()
