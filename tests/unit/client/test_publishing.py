"""The directories that `publish_weights` saves."""

import os
import stat
from pathlib import Path
from types import SimpleNamespace

import pytest

from rollout_client.publishing import save_model


@pytest.mark.parametrize(("umask", "expected_mode"), [(0o022, 0o644), (0o077, 0o600)])
def test_saved_weights_have_the_permissions_of_the_umask(tmp_path, umask, expected_mode):
    model = SimpleNamespace(save_pretrained=lambda directory: Path(directory, "model.safetensors").touch(0o600))
    original_umask = os.umask(umask)
    try:
        directory = save_model(model, tmp_path, "default", 1)
    finally:
        os.umask(original_umask)
    assert stat.S_IMODE((directory / "model.safetensors").stat().st_mode) == expected_mode
