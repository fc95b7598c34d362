"""The `python` environment: its two formats, its grader, and the isolation of both sandboxes."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest

from rollout_service.envs import EnvironmentFailure
from rollout_service.envs.builtin.python.grader import GraderError, is_answer_correct, warm_up_grader
from rollout_service.envs.builtin.python.sandbox.protocol import SandboxOptions
from rollout_service.envs.builtin.python.sandbox.session import SandboxSession
from rollout_service.envs.registry import open_environments
from rollout_service.errors import SetupError
from rollout_service.settings import EnvSettings
from rollout_service.testing import tool_call
from tests.support.harness import make_script, start_service
from tests.support.programs import ROOT, require_program
from tests.support.trajectories import assert_exact_logprobs, get_tool_results
from tests.support.waiting import wait_until

STATE_LOST_NOTICE = "all variables and imports are lost"
INFINITE_LOOP = "while True: pass"


@pytest.fixture(params=["monty", pytest.param("bubblewrap", marks=pytest.mark.external)])
def sandbox(request):
    if request.param == "bubblewrap":
        require_program("bwrap")
    return request.param


@pytest.fixture
def open_interpreter():
    """Yield a function that opens a session and returns its `run` method. Assert that no process outlives the test."""
    with contextlib.ExitStack() as stack:

        def open_session(sandbox, **options):
            if sandbox == "bubblewrap":
                require_program("bwrap")
            return stack.enter_context(
                contextlib.closing(SandboxSession(SandboxOptions(sandbox=sandbox, **options)))
            ).run

        before = get_descendants()
        yield open_session
        started = get_descendants() - before
    assert not filter_running(started)


def get_descendants():
    return set(psutil.Process().children(recursive=True))


def filter_running(processes):
    running = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                running.append(process)
    return running


def make_python_call(code):
    return tool_call("python", code=code)


def make_env_config(**options):
    return {"maths": {"target": "python", "options": options}}


async def open_python_environment(**settings):
    async with open_environments({"maths": EnvSettings(target="python", **settings)}):
        pass


def test_session_keeps_state_and_prints_the_last_value(open_interpreter, sandbox):
    run = open_interpreter(sandbox)
    assert run("import math\ndef f(n):\n    return math.factorial(n)") == "(no output)"
    assert run("print('根号'); (f(5),\n 'é')  # Two values.") == "根号\n(120, 'é')"
    failed = run("print('before')\nf(3) / 0")
    assert failed.startswith("before\nTraceback") and failed.endswith("ZeroDivisionError: division by zero")
    assert "SyntaxError" in run("x = (")
    assert "Error" in run("input()")
    assert run("f(3)") == "6"


def test_code_cannot_access_host_files(open_interpreter, sandbox, tmp_path):
    secret = tmp_path / "secret"
    secret.write_text("swordfish")
    run = open_interpreter(sandbox)
    for code in [f"open({str(secret)!r}).read()", f"open({str(secret)!r}, 'w').write('gone')"]:
        assert run(code).splitlines()[-1].startswith(("PermissionError", "FileNotFoundError"))
    assert secret.read_text() == "swordfish"


def test_code_cannot_connect_to_a_loopback_listener(open_interpreter, sandbox):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        output = open_interpreter(sandbox)(f"import socket\nsocket.socket().connect({listener.getsockname()})")
        assert output.splitlines()[-1].startswith(("PermissionError", "ModuleNotFoundError"))
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_code_cannot_read_environment_variables(open_interpreter, sandbox, monkeypatch):
    monkeypatch.setenv("SECRET", "swordfish")
    output = open_interpreter(sandbox)("import os\nos.environ['SECRET']")
    assert output.splitlines()[-1].startswith(("KeyError", "RuntimeError")) and "swordfish" not in output


@pytest.mark.parametrize("code", [INFINITE_LOOP, "while True: print('x' * 100)", "pow(3, 7 ** 30000, 11 ** 30000)"])
def test_code_that_exceeds_timeout_s_is_terminated(open_interpreter, sandbox, code):
    run = open_interpreter(sandbox, timeout_s=0.1)
    run("x = 1")
    output = run(code)
    assert "time limit of 0.1 s" in output and STATE_LOST_NOTICE in output and len(output) < 8300
    assert "NameError" in run("x")


@pytest.mark.parametrize("code", ["x = 'a' * 10**9", "x = []\nwhile True: x.append('a' * 10**6 + str(len(x)))"])
def test_code_that_exceeds_memory_mb_gets_a_memory_error(open_interpreter, sandbox, code):
    run = open_interpreter(sandbox, memory_mb=64)
    run("retained = 1")
    output = run(code)
    assert "MemoryError" in output
    assert (run("x = None\nretained") == "1") == (STATE_LOST_NOTICE not in output)


def test_long_output_keeps_its_start_and_end(open_interpreter, sandbox):
    run = open_interpreter(sandbox, max_output_chars=100)
    assert run("x = 1\nprint('a' * 500_000 + 'z' * 499_999)") == (
        "a" * 50 + "\n[999900 characters of output left out]\n" + "z" * 49
    )
    assert run("x") == "1"


def test_sessions_share_no_variables_or_files(open_interpreter, sandbox):
    first = open_interpreter(sandbox)
    second = open_interpreter(sandbox)
    first("x = 1\nopen('/tmp/note', 'w').write('hello')")
    assert first("x") == "1"
    assert "NameError" in second("x")
    assert "Error" in second("open('/tmp/note').read()")


@pytest.mark.external
def test_bubblewrap_mounts_only_default_and_requested_packages(open_interpreter):
    run = open_interpreter("bubblewrap", packages=["idna"])
    assert run("import numpy, sympy, idna\nprint(numpy.linalg.det(numpy.eye(3)), sympy.sqrt(8))") == "1.0 2*sqrt(2)"
    assert "ModuleNotFoundError" in run("import pytest")
    hidden = [str(path) for path in (ROOT / "pyproject.toml", Path(pytest.__file__), Path("/proc/self"))]
    assert run(f"import os\n[path for path in {hidden} if os.path.exists(path)]") == "[]"
    assert run("import glob\nglob.glob(os.path.dirname(os.__file__) + '/site-packages/*')") == "[]"


@pytest.mark.external
def test_bubblewrap_denies_new_processes_and_threads(open_interpreter):
    run = open_interpreter("bubblewrap", scratch_mb=1)
    assert "PermissionError" in run("import os\nos.fork()")
    assert "can't start new thread" in run("import threading\nthreading.Thread().start()")


@pytest.mark.external
def test_bubblewrap_allows_writes_only_within_scratch_mb(open_interpreter):
    run = open_interpreter("bubblewrap", scratch_mb=1)
    assert run("import pathlib\npathlib.Path('small').write_bytes(bytes(1000))") == "1000"
    assert "No space left" in run("pathlib.Path('large').write_bytes(bytes(2 << 20))")
    assert "Read-only file system" in run("pathlib.Path('/elsewhere').touch()")


@pytest.mark.external
@pytest.mark.parametrize("statement", ["open(name, 'w').close()", "os.mkdir(name)", "os.symlink('x', name)"])
def test_bubblewrap_limits_the_number_of_files(open_interpreter, statement):
    run = open_interpreter("bubblewrap", scratch_mb=1)
    assert run(f"import os\nfor name in map(str, range(200)): {statement}") == "(no output)"
    assert "more than 256 files" in run(f"for name in map(str, range(200, 100_000)): {statement}")
    assert run("import os\nos.listdir()") == "[]"


def test_time_without_a_cpu_does_not_count_toward_the_limit(open_interpreter, sandbox, monkeypatch):
    """Suspension stands in for load: the interpreter makes no progress for longer than `total_timeout_s`."""
    monkeypatch.setattr("rollout_service.envs.builtin.python.sandbox.usage._BLOCKED_STATES", ("S",))
    monkeypatch.setattr(SandboxOptions, "total_timeout_s", 0.5)
    before = get_descendants()
    run = open_interpreter(sandbox)
    run("x = 1")
    (interpreter,) = [process for process in get_descendants() - before if not process.children()]
    code = "x + 1"
    if sandbox == "bubblewrap":  # Each call resumes this sandbox.
        code = f"import os\nos.kill(os.getpid(), {signal.SIGSTOP:d})\n{code}"
    interpreter.suspend()
    is_finished = threading.Event()

    def resume_periodically():
        while not is_finished.wait(1):
            interpreter.resume()

    thread = threading.Thread(target=resume_periodically)
    thread.start()
    try:
        assert run(code) == "2"
    finally:
        is_finished.set()
        thread.join()


@pytest.mark.external
def test_bubblewrap_terminates_code_that_cancels_its_cpu_timer(open_interpreter):
    run = open_interpreter("bubblewrap", timeout_s=0.01)
    assert "time limit" in run(f"import signal\nsignal.setitimer(signal.ITIMER_PROF, 0)\n{INFINITE_LOOP}")


@pytest.mark.external
def test_bubblewrap_terminates_sleeping_code(open_interpreter):
    run = open_interpreter("bubblewrap", timeout_s=0.1)
    assert "time limit" in run("import time\ntime.sleep(1000)")


@pytest.mark.external
def test_bubblewrap_loses_state_on_process_exit_but_not_on_system_exit(open_interpreter):
    run = open_interpreter("bubblewrap")
    assert STATE_LOST_NOTICE in run("import os\nos._exit(3)")
    assert run("x = 2\nexit()") == "(no output)"
    assert run("x") == "2"


@pytest.mark.external
async def test_bubblewrap_is_suspended_between_calls(open_interpreter):
    before = get_descendants()
    open_interpreter("bubblewrap")("x = 1")
    (python,) = [process for process in get_descendants() - before if not process.children()]
    assert await wait_until(lambda: python.status() == psutil.STATUS_STOPPED)


async def test_sandbox_start_failure_is_reported_and_runs_no_code(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SetupError, match="install the package bubblewrap"):
        await open_python_environment(options={"sandbox": "bubblewrap"})
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'bwrap: no namespaces here' >&2; exit 1")
    (tmp_path / "bwrap").chmod(0o755)
    with pytest.raises(SetupError, match="did not start: bwrap: no namespaces here"):
        await open_python_environment(options={"sandbox": "bubblewrap"})
    monkeypatch.setenv("MONTY_BIN", str(tmp_path / "absent"))
    for sandbox in ["monty", "bubblewrap"]:
        with pytest.raises(EnvironmentFailure, match=f"the {sandbox} sandbox did not start"):
            SandboxSession(SandboxOptions(sandbox=sandbox)).run(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"options": {"timeout": 3}}, "options.timeout: unknown field"),
        ({"options": {"sandbox": "none"}}, "'monty' or 'bubblewrap'"),
        ({"options": {"packages": ["numpy"]}}, 'packages needs sandbox = "bubblewrap"'),
        pytest.param(
            {"options": {"sandbox": "bubblewrap", "interpreter": "/absent/python"}},
            "/absent/python does not run",
            marks=pytest.mark.external,
        ),
        pytest.param(
            {"options": {"sandbox": "bubblewrap", "packages": ["absent"]}},
            "cannot import absent",
            marks=pytest.mark.external,
        ),
        ({"isolated": False}, "remove isolated = false"),
    ],
)
async def test_invalid_options_fail_startup(settings, message):
    if settings.get("options", {}).get("sandbox") == "bubblewrap":
        require_program("bwrap")
    with pytest.raises(SetupError, match=message):
        await open_python_environment(**settings)


@pytest.mark.parametrize(("module", "extra"), [("pydantic_monty", "sandbox"), ("math_verify", "math")])
async def test_missing_extra_is_named_in_the_error(monkeypatch, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(SetupError, match=rf"rollout-service\[{extra}\]"):
        await open_python_environment()
    async with open_environments({}) as environments:
        assert "python" not in environments


def test_registering_imports_neither_grader_nor_sandbox():
    code = (
        "import sys; from rollout_service.settings import EnvSettings;"
        "from rollout_service.envs.builtin.python import Python; Python._for_settings(EnvSettings());"
        "print({'sympy', 'math_verify', 'pydantic_monty'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.fixture(scope="module")
def grade():
    warm_up_grader()
    return lambda gold, completion: is_answer_correct(gold, completion, timeout_s=1)


@pytest.mark.parametrize(
    ("gold", "completion", "correct"),
    [
        (84, "The answer is 84.", True),
        ("1,000", r"\boxed{1000}", True),
        ("025", r"\boxed{25}", True),
        (r"\frac{1}{2}", r"After 3 steps, \boxed{0.5}. That took 7 lines.", True),
        (r"$\sqrt{8}$", r"\boxed{2\sqrt{2}}", True),
        (r"So it is \boxed{(1, 2]}.", r"\boxed{(1,2]}", True),
        (1e-4, r"\boxed{0.0001}", True),
        (1e-7, r"\boxed{10^{-7}}", True),
        ("84", r"\boxed{85}", False),
        ("84", r"\boxed{83} or \boxed{84}", True),
        ("84", r"$\boxed{84}$, no: $\boxed{83}$.", False),
        ("no", r"\boxed{on}", False),
        ("no", r"\boxed{no}", True),
        ("ab", r"\boxed{ba}", True),
        ("84", "", False),
        ("84", r"\boxed{\frac{1}{", False),
        ("84", r"\boxed{\frac{1}{0}}", False),
        ("84", r"\boxed{\begin{pmatrix}1\\2\end{pmatrix}}", False),
        ("84", r"\boxed{9^{9^{9^{9}}}}", False),
        pytest.param("84", r"\boxed{" + "(" * 3000 + "1" + ")" * 3000 + "}", False, id="deep"),
    ],
)
def test_grader_returns_the_expected_verdict(grade, gold, completion, correct):
    before = get_descendants()
    assert grade(gold, completion) is correct
    assert get_descendants() <= before


@pytest.mark.parametrize("gold", ["", "???", r"\frac{1}{", float("nan")])
def test_unparsable_gold_answer_raises_grader_error(grade, gold):
    with pytest.raises(GraderError, match="cannot grade against the answer"):
        grade(gold, "")


@pytest.mark.parametrize(("fault", "message"), [(lambda *_: 1 / 0, "ZeroDivision"), (lambda *_: os._exit(9), "died")])
def test_grader_failure_raises_grader_error(grade, monkeypatch, fault, message):
    monkeypatch.setattr("math_verify.grader.sympy_expr_eq", fault)
    with pytest.raises(GraderError, match=message):
        grade("84", "84")


async def test_python_episode_runs_with_default_settings():
    async with start_service(
        make_script(make_python_call("x = 12"), make_python_call("```python\nx * 7\n```"), r"\boxed{84}")
    ) as harness:
        correct = await harness.run_episode(env="python", args={"answer": 84})
        incorrect = await harness.run_episode(env="python", args={"answer": "85"})
        unfinished = await harness.run_episode(env="python", args={"answer": 84}, budget={"max_turns": 2})
        ungraded = await harness.run_episode(env="python", args={"answer": "???"})
    assert_exact_logprobs(correct)
    assert get_tool_results(correct) == ["(no output)", "84"]
    assert (correct.reward, incorrect.reward, unfinished.reward) == (1, 0, 0)
    assert (ungraded.status, ungraded.reward) == ("failed", None)
    assert "'???'" in ungraded.error.message


async def test_exceeded_limit_is_recorded_as_the_call_error():
    script = make_script(*map(make_python_call, [INFINITE_LOOP, "'a' * 10**9", "1 / 0"]), r"\boxed{1}")
    async with start_service(script, env=make_env_config(timeout_s=0.1)) as harness:
        trajectory = await harness.run_episode(env="maths", args={"answer": 1})
    assert [call.error for turn in trajectory.turns for call in turn.tool_calls] == ["timeout", "raised", None]
    assert get_tool_results(trajectory)[0].startswith("TimeoutError") and trajectory.reward == 1


async def test_retool_format_inserts_output_inline():
    def script(turn):
        parts = [
            "<think><code>\n```py\nx = 6\n```\n</code>",
            "</think><code>print(x * 14)</code>",
            r"It is \boxed{84}.",
        ]
        return "".join(parts[turn.text.count("</interpreter>") :])

    async with start_service(script, env=make_env_config(format="retool")) as harness:
        task = {"env": "maths", "args": {"answer": 84}}
        group = await harness.run_group(**task, sampling={"stop": ["</code>"]})
        unfinished = await harness.run_episode(**task, sampling={"stop": ["</code>"]}, budget={"max_turns": 2})
        unstopped = await harness.run_episode(**task)
    (trajectory,) = group.trajectories
    assert_exact_logprobs(trajectory)
    assert not group.tools
    assert trajectory.messages[-1]["content"].endswith("</code>\n<interpreter>\n84\n</interpreter>\nIt is \\boxed{84}.")
    assert (trajectory.reward, len(trajectory.turns), unfinished.reward) == (1, 3, 0)
    assert unstopped.status == "failed" and '"stop": ["</code>"]' in unstopped.error.message


async def test_isolated_episodes_leave_no_process_after_timeout_cancel_or_shutdown(sandbox):
    def script(turn):
        main_script = make_script(
            make_python_call("x"),
            make_python_call("x = 1"),
            make_python_call(INFINITE_LOOP),
            make_python_call("x"),
            r"\boxed{1}",
        )
        return make_python_call(INFINITE_LOOP) if "Spin." in turn.text else main_script(turn)

    before = get_descendants()
    async with start_service(script, env=make_env_config(sandbox=sandbox, timeout_s=600)) as harness:
        task = {"env": "maths", "args": {"answer": 1}}
        group = await harness.run_group(**task, n=2, budget={"tool_timeout_s": 2})
        for trajectory in group.trajectories:
            first_output, _, timeout_output, next_output = get_tool_results(trajectory)
            assert "NameError" in first_output and "did not finish within 2 s" in timeout_output
            assert STATE_LOST_NOTICE in next_output and "NameError" in next_output
            assert (trajectory.reward, trajectory.attempts) == (1, 1)
        await wait_until(lambda: len(filter_running(get_descendants() - before)) == 2)
        (fork_server,) = [process for process in filter_running(get_descendants() - before) if not process.children()]

        await harness.http.post("/v1/runs/spin/tasks", json={"tasks": [{"prompt": "Spin.", **task}]})
        await wait_until(lambda: len(fork_server.children(recursive=True)) == {"monty": 2, "bubblewrap": 4}[sandbox])
        running = fork_server.children(recursive=True)
        await harness.http.post("/v1/runs/spin/cancel", json={})
        await wait_until(lambda: not filter_running(running))

        await harness.http.post("/v1/runs/spin/tasks", json={"tasks": [{"prompt": "Spin.", **task}]})
        await wait_until(lambda: len(fork_server.children(recursive=True)) == len(running))
        running = [fork_server, *fork_server.children(recursive=True)]
    await wait_until(lambda: not filter_running(running))
