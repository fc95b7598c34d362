"""schemathesis hooks for test_openapi.py. They restrict requests to the test's own servers, and shorten waits."""

import os
from pathlib import Path

import schemathesis

ENGINE_URL, SPARE_ENGINE_URL = os.environ["ROLLOUT_TEST_ENGINES"].split()


@schemathesis.hook
def before_call(context, case, kwargs):
    """Replace generated values that would name another host, block, or correctly cause a 5xx."""
    query = case.query or {}
    body = case.body if isinstance(case.body, dict) else {}
    if case.path == "/v1/engines":
        if "url" in body and isinstance(body["url"], str):
            body["url"] = SPARE_ENGINE_URL
        # Without its engine the service would correctly return 503, so redirect removals to the spare engine.
        if ENGINE_URL in str(query) or query.get("url") == "":
            query["url"] = SPARE_ENGINE_URL
    if _is_in_range(query.get("wait"), 3600):
        query["wait"] = 0.001
    if case.path.endswith("/pause") and _is_in_range(body.get("timeout_s"), 60):
        body["timeout_s"] = 60  # A shorter timeout could correctly cause a 504.
    # A random run name would almost always get a 404, and the stream of an open run never ends.
    run = str((case.path_parameters or {}).get("run", ""))
    if case.method.upper() == "DELETE":
        if run in ("open", "closed"):
            case.path_parameters["run"] = "other"
    elif run[:1].isalnum() and run.isascii():
        if case.path.endswith(("/stream", "/close")):
            case.path_parameters["run"] = "closed"
        elif run.isalnum():
            case.path_parameters["run"] = ("open", "closed", run)[len(run) % 3 - 1]


@schemathesis.hook
def after_call(context, case, response):
    """Append each operation that succeeds to the file `succeeded`."""
    if response.status_code < 300:
        with Path("succeeded").open("a") as file:
            print(case.method.lower(), case.path, file=file)


def _is_in_range(value, limit):
    """Return whether the generated `value` is a number above 0 and at most `limit`."""
    try:
        return 0 < float(value[-1] if isinstance(value, list) else value) <= limit
    except (TypeError, ValueError, IndexError, OverflowError):
        return False
