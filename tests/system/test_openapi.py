"""schemathesis generates valid and invalid requests from the OpenAPI document. None may cause a 5xx."""

import asyncio
import os
import subprocess
import sys

import aiohttp
import pytest

from rollout_client import AsyncClient
from rollout_service.testing import ScriptedVllm
from tests.support.harness import start_service
from tests.support.models import load_qwen_template
from tests.support.programs import ROOT

API_KEY = "a-key-for-this-test"


def restrict_connections(monkeypatch, allowed_urls):
    """Block the service's connections outside `allowed_urls`, and return the list that collects the blocked URLs."""
    connect = aiohttp.BaseConnector.connect
    blocked_urls = []

    async def connect_if_allowed(self, request, *arguments, **options):
        if str(request.url.origin()) not in allowed_urls:
            blocked_urls.append(request.url)
            raise aiohttp.ClientConnectionError("not an engine of this test")
        return await connect(self, request, *arguments, **options)

    monkeypatch.setattr(aiohttp.BaseConnector, "connect", connect_if_allowed)
    return blocked_urls


@pytest.mark.timeout(1800)
async def test_no_generated_request_causes_a_server_error(store_url, tmp_path, monkeypatch):
    async with ScriptedVllm(load_qwen_template()) as engine, ScriptedVllm(load_qwen_template()) as spare_engine:
        blocked_urls = restrict_connections(monkeypatch, {engine.url, spare_engine.url})
        async with start_service(engine=engine, api_key=API_KEY, store=store_url) as harness:
            for run in ("open", "closed", "other"):
                async with AsyncClient(harness.service.url, run, api_key=API_KEY) as client:
                    await client.rollout([{"id": "0", "prompt": "Go.", "n": 2}])
                    if run == "closed":
                        await client.close_run()
            command = [sys.executable, "-m", "schemathesis.cli", "run", f"{harness.service.url}/openapi.json"]
            command += ["--header", f"Authorization: Bearer {API_KEY}", "--checks", "not_a_server_error"]
            command += ["--max-examples", os.environ.get("ROLLOUT_TEST_EXAMPLES", "10"), "--seed", "0"]
            command += ["--request-timeout", "120", "--max-redirects", "0", "--suppress-health-check", "all"]
            extra_env = {"SCHEMATHESIS_HOOKS": str(ROOT / "tests/support/openapi_hooks.py")}
            extra_env["ROLLOUT_TEST_ENGINES"] = f"{engine.url} {spare_engine.url}"
            result = await asyncio.to_thread(
                subprocess.run, command, cwd=tmp_path, env=os.environ | extra_env, capture_output=True, text=True
            )
            print(result.stdout, result.stderr)
            assert result.returncode == 0 and not blocked_urls
            harness.http.headers["authorization"] = f"Bearer {API_KEY}"
            paths = (await harness.http.get("/openapi.json")).json()["paths"]
    operations = {f"{method} {path}" for path, methods in paths.items() for method in methods}
    assert operations - set((tmp_path / "succeeded").read_text().splitlines()) == set()
