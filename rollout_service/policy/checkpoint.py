"""Validates a directory of weights before any engine loads it, since a failed load leaves vLLM partly updated."""

import contextlib
import hashlib
import math
from pathlib import Path
from typing import NamedTuple

import msgspec
from huggingface_hub import try_to_load_from_cache
from safetensors import SafetensorError, safe_open

from ..errors import InvalidFieldError

_ADAPTER_CONFIG = "adapter_config.json"
_ADAPTER_WEIGHTS = "adapter_model.safetensors"
_MODEL_CONFIG = "config.json"
_INDEX = "model.safetensors.index.json"
_OPTIONAL_TENSOR_SUFFIXES = ("rotary_emb.inv_freq", ".attn.bias", ".attn.masked_bias")
"""Buffers that some published checkpoints contain, and that `save_pretrained` omits."""

TensorShapes = dict[str, tuple[int, ...]]


class Checkpoint(NamedTuple):
    """A complete directory of full weights, or of a PEFT LoRA adapter."""

    path: Path
    relative_path: str
    """`path` relative to `weights_root`."""
    is_adapter: bool
    fingerprint: str


class _ShardIndex(msgspec.Struct):
    """The field of `model.safetensors.index.json` that is checked."""

    weight_map: dict[str, str]


class _ModelConfig(msgspec.Struct):
    """The field of `config.json` that is checked."""

    tie_word_embeddings: bool = True


class _AdapterConfig(msgspec.Struct):
    """The field of `adapter_config.json` that is checked."""

    peft_type: str


def validate_checkpoint(root: Path | None, directory: str, reference: Path | None) -> Checkpoint:
    """Return the checkpoint in `directory` under `root`, or raise InvalidFieldError for the field `weights`.

    Full weights must have all tensors of the checkpoint in `reference`, if there is one.
    """
    path = _resolve_directory(root, directory)
    assert root
    try:
        fingerprint = compute_fingerprint(path)
        is_adapter = (path / _ADAPTER_CONFIG).is_file()
        if is_adapter:
            _validate_adapter(path)
        else:
            _validate_full_weights(path, reference)
    except (OSError, ValueError, SafetensorError) as error:
        raise InvalidFieldError("weights", f"{directory!r} is not a complete checkpoint: {error}") from None
    return Checkpoint(path, str(path.relative_to(root.resolve())), is_adapter, fingerprint)


def locate_published_directory(root: Path | None, directory: str, fingerprint: str | None) -> Path:
    """Return the path of `directory`. Raise InvalidFieldError if its files no longer have this `fingerprint`."""
    path = _resolve_directory(root, directory)
    with contextlib.suppress(OSError):
        if fingerprint in (None, compute_fingerprint(path)):
            return path
    raise InvalidFieldError("weights", f"the files in {directory!r} have changed since it was published")


def compute_fingerprint(path: Path) -> str:
    """Return a digest of the names, sizes and modification times of the weight files in the directory `path`."""
    files = sorted([*path.glob("*.safetensors"), *path.glob(_ADAPTER_CONFIG)])
    description = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    return hashlib.blake2b(msgspec.json.encode(description), digest_size=16).hexdigest()


def find_model_directory(model: str) -> Path | None:
    """Return the local directory of `model`, a path or a name in Hugging Face's cache. Nothing is downloaded."""
    if Path(model).is_dir():
        return Path(model)
    with contextlib.suppress(ValueError):
        config = try_to_load_from_cache(model, _MODEL_CONFIG)
        if isinstance(config, str):
            return Path(config).parent
    return None


def _resolve_directory(root: Path | None, directory: str) -> Path:
    if root is None:
        raise InvalidFieldError("weights", "start the service with weights_root, the directory of the checkpoints")
    is_outside = False
    with contextlib.suppress(OSError, ValueError):
        path = (root / directory).resolve()
        is_outside = not path.is_relative_to(root.resolve())
        if not is_outside and path.is_dir():
            return path
    problem = "is outside weights_root" if is_outside else "is not a directory; a relative path starts at weights_root"
    raise InvalidFieldError("weights", f"{directory!r:.200} {problem} ({root.resolve()})")


def _validate_adapter(path: Path) -> None:
    peft_type = msgspec.json.decode((path / _ADAPTER_CONFIG).read_bytes(), type=_AdapterConfig).peft_type
    if peft_type != "LORA":
        raise ValueError(f"its peft_type is {peft_type!r}, and the engines serve only LORA")
    names = _read_tensor_shapes(path / _ADAPTER_WEIGHTS).keys()
    counterparts = {name.replace("lora_A", "lora_B") for name in names} | {
        name.replace("lora_B", "lora_A") for name in names
    }
    if not names or counterparts - names:
        raise ValueError(f"{_ADAPTER_WEIGHTS} lacks {min(counterparts - names, default='tensors')}")


def _validate_full_weights(path: Path, reference: Path | None) -> None:
    if not (path / _MODEL_CONFIG).is_file():
        raise ValueError(f"it has neither {_MODEL_CONFIG} nor {_ADAPTER_CONFIG}")
    config = msgspec.json.decode((path / _MODEL_CONFIG).read_bytes(), type=_ModelConfig)
    shapes = _read_model_shapes(path)
    expected: TensorShapes = {}
    with contextlib.suppress(OSError, ValueError, SafetensorError):  # Only the reference's tokenizer may be local.
        expected = _read_model_shapes(reference) if reference else {}
    for name in expected.keys() & shapes.keys():
        if shapes[name] != expected[name]:
            raise ValueError(f"tensor {name} has the shape {shapes[name]}, but the served model's has {expected[name]}")
    optional_suffixes = _OPTIONAL_TENSOR_SUFFIXES + ("lm_head.weight",) * config.tie_word_embeddings
    missing = sorted(name for name in expected.keys() - shapes.keys() if not name.endswith(optional_suffixes))
    # A library may save tensors under other names or fused, so missing tensors must also be missing in total size.
    renamed_size = sum(math.prod(shapes[name]) for name in shapes.keys() - expected.keys())
    if sum(math.prod(expected[name]) for name in missing) > renamed_size:
        raise ValueError(f"it lacks {len(missing)} tensors of the served model, such as {missing[0]}")


def _read_model_shapes(path: Path) -> TensorShapes:
    weight_map = {}
    if (path / _INDEX).is_file():
        weight_map = msgspec.json.decode((path / _INDEX).read_bytes(), type=_ShardIndex).weight_map
    files = {path / Path(name).name for name in weight_map.values()} or set(path.glob("*.safetensors"))
    if not weight_map and any("-of-" in file.name for file in files):
        raise ValueError(f"it has shards, but no {_INDEX}")
    shapes = {name: shape for file in sorted(files) for name, shape in _read_tensor_shapes(file).items()}
    if not shapes:
        raise ValueError("it has no tensors in .safetensors files")
    if weight_map.keys() - shapes.keys():
        raise ValueError(f"{_INDEX} lists the tensor {min(weight_map.keys() - shapes.keys())}, which no shard has")
    return shapes


def _read_tensor_shapes(file: Path) -> TensorShapes:
    """Read the header of `file`. safetensors also checks that the file is as long as the header requires."""
    try:
        with safe_open(file, "numpy") as tensors:  # type: ignore[no-untyped-call, unused-ignore]
            return {name: tuple(tensors.get_slice(name).get_shape()) for name in tensors.keys()}  # noqa: SIM118
    except (SafetensorError, FileNotFoundError) as error:
        raise ValueError(f"{file.name} is missing, truncated or damaged ({error})") from None
