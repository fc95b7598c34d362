"""Reads the manual's pages and runs their code blocks."""

import os
import re
import subprocess
import sys
from pathlib import Path

from tests.support.programs import ROOT


def read_page(page):
    return (ROOT / page).read_text(encoding="utf-8")


def get_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", read_page(page), re.DOTALL | re.MULTILINE)


def run_command(command, directory):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    result = subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True, timeout=240)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout
