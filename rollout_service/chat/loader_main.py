"""The subprocess that loads a tokenizer with `AutoTokenizer` and writes the result as JSON.

Usage: `python -P loader_main.py MODEL_NAME OUTPUT_FD [--allow-torch]`. It runs as a script, so that it imports nothing
from the service.
"""

import gc
import json
import os
import signal
import sys
from pathlib import Path
from typing import Any


def _read_stop_ids(model_name: str) -> list[int | None]:
    """Return the EOS ids of the generation config or, if there is none, of the model config, as vLLM does."""
    from transformers.utils.hub import cached_file

    for file_name in ("generation_config.json", "config.json"):
        path = cached_file(model_name, file_name, _raise_exceptions_for_missing_entries=False)
        if path:
            ids = json.loads(Path(path).read_bytes()).get("eos_token_id")
            return ids if isinstance(ids, list) else [ids]
    return []


def _export_tokenizer(model_name: str) -> dict[str, Any]:
    """Return the fields of `loader.PretrainedTokenizer` for `model_name`."""
    from transformers import AutoTokenizer

    tokenizer: Any = AutoTokenizer.from_pretrained(model_name)
    return {
        "backend_json": tokenizer.backend_tokenizer.to_str(),
        "encode_special_tokens": tokenizer.backend_tokenizer.encode_special_tokens,
        "special_tokens": tokenizer.special_tokens_map,
        "stop_ids": list({tokenizer.eos_token_id, *_read_stop_ids(model_name)} - {None}),
        "chat_template": tokenizer.chat_template,
        "response_template": getattr(tokenizer, "response_template", None),
    }


def main() -> None:
    model_name, output_fd, *flags = sys.argv[1:]
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    gc.disable()
    if "--allow-torch" not in flags:
        sys.modules["torch"] = None  # type: ignore[assignment]  # transformers now treats torch as not installed.
    try:
        result = json.dumps({"tokenizer": _export_tokenizer(model_name)})
    except Exception as error:
        result = json.dumps(
            {"error": f"{type(error).__name__}: {error}", "is_import_error": isinstance(error, ImportError)}
        )
    with os.fdopen(int(output_fd), "w", encoding="utf-8") as output:
        output.write(result)
    sys.stdout.flush()
    os._exit(0)  # Interpreter shutdown would only spend CPU time on unloading transformers.


if __name__ == "__main__":
    main()
