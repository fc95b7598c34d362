"""A pytest plugin that skips the test modules and tests that import an optional package which is not installed.

Only the compatibility environments load it (`pytest -p`). In the development environment such an import still fails.
"""

import pytest

OPTIONAL_PACKAGES = frozenset(
    {
        "anthropic",
        "apprise",
        "bm25s",
        "math_verify",
        "mcp",
        "openai",
        "playwright",
        "psycopg",
        "pyarrow",
        "pydantic_monty",
        "torch",
    }
)


def find_missing_package(error):
    """Return the optional package whose absence caused `error`, or None."""
    while error is not None:
        if isinstance(error, ModuleNotFoundError) and error.name in OPTIONAL_PACKAGES:
            return error.name
        error = error.__cause__
    return None


def skip_if_package_missing(report, call, node):
    """Change `report` of `node` from failed to skipped if `call` failed because an optional package is missing."""
    package_name = find_missing_package(call.excinfo.value) if report.failed and call.excinfo else None
    if package_name is not None:
        report.outcome = "skipped"
        report.longrepr = (str(node.path), 1, f"{package_name} is not installed")


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    skip_if_package_missing(report, report.call, collector)
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    skip_if_package_missing(report, call, item)
    return report
