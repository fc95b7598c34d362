"""Tests the Dockerfile and deploy/, as far as that is possible without a Docker engine, a cluster or Slurm."""

import asyncio
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import kubernetes_validate
import pytest
import yaml

from rollout_client import AsyncClient, Client
from rollout_service.cli.process import _SHUTDOWN_TIMEOUT_S
from rollout_service.settings import Settings, load_settings
from tests.support import cluster
from tests.support.harness import start_service
from tests.support.models import SMOLLM
from tests.support.programs import ROOT, require_program
from tests.support.trajectories import assert_exact_logprobs

DEPLOY_DIRECTORY = ROOT / "deploy"
COMPOSE_SECRETS = ["POSTGRES_PASSWORD", "ROLLOUT_API_KEY", "VLLM_API_KEY"]
MANIFESTS = {
    document["kind"]: document
    for path in sorted(DEPLOY_DIRECTORY.glob("kubernetes/*.yaml"))
    for document in yaml.safe_load_all(path.read_text())
}
WEIGHT_UPDATE_VARIABLES = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
WEIGHT_UPDATE_FLAGS = {"--enable-lora", "--api-server-count=1", '--weight-transfer-config={"backend": "nccl"}'}
WORKLOAD_KINDS = ["Deployment", "Job"]
TRAINER_SOURCE = """
import os, sys
from rollout_client import Client
client = Client(f"http://127.0.0.1:{os.environ['ROLLOUT_PORT']}")
(group,) = client.rollout([{"prompt": "Go.", "sampling": {"top_k": 5}}])
print("trained on", group.status, sys.argv[1:], len(os.environ["ROLLOUT_API_KEY"]))
print("weights_root exists:", os.path.isdir(os.environ["ROLLOUT_WEIGHTS_ROOT"]))
sys.exit(7)
"""
SLURM_STUB_SCRIPTS = {
    "scontrol": r"printf 'first\n127.0.0.1\n'",
    "srun": 'while [ "${1#--}" != "$1" ]; do shift; done; exec "$@"',
    "vllm": 'echo "$*"; env | grep "^VLLM_.*=1$"; shift; exec python -m tests.support.fake_vllm_command "$@"',
    "rollout": 'exec python -m rollout_service "$@"',
}


def run_command(*command, **options):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)


def parse_dockerfile_stages():
    """Return a list of (instruction, arguments) pairs for each stage of the Dockerfile."""
    text = re.sub(r"(?m)^#.*\n|\\\n", "", (ROOT / "Dockerfile").read_text())
    return [[line.split(" ", 1) for line in stage.splitlines()[1:] if line] for stage in text.split("FROM ")[1:]]


def get_image_variables():
    """Return the environment variables that the image sets."""
    return dict(assignment.split("=") for assignment in dict(parse_dockerfile_stages()[-1])["ENV"].split())


def load_container_settings(variables):
    """Return the settings of a container with `variables`. Unlike the service, reject unknown ROLLOUT_* variables."""
    overrides = {
        name.removeprefix("ROLLOUT_").lower(): value
        for name, value in (get_image_variables() | variables).items()
        if name.startswith("ROLLOUT_")
    }
    return load_settings(None, overrides)


def run_build_stage(instructions, source_directory, prefix):
    """Run the COPY and RUN `instructions` in `source_directory`, installing into `prefix`. Then delete the source."""
    source_directory.mkdir()
    for *names, target in (arguments.split() for instruction, arguments in instructions if instruction == "COPY"):
        for name in names:
            assert f"!{name}" in (ROOT / ".dockerignore").read_text().splitlines()
            copy_path = shutil.copytree if (ROOT / name).is_dir() else shutil.copy
            copy_path(ROOT / name, source_directory / target)
    script = f"{dict(instructions)['ARG']}; {dict(instructions)['RUN']}".replace("/opt/rollout", str(prefix))
    search_path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    result = run_command("sh", "-c", script, cwd=source_directory, env=os.environ | {"PATH": search_path})
    assert result.returncode == 0, result.stdout + result.stderr
    shutil.rmtree(source_directory)


def run_compose_config(**variables):
    command = [require_program("docker-compose"), "--file", DEPLOY_DIRECTORY / "compose.yaml", "--env-file", os.devnull]
    variables = {"MODEL": SMOLLM, "HOME": str(Path.home())} | variables
    return run_command(*command, "config", "--format", "json", env=variables)


def get_pod_spec(kind):
    return MANIFESTS[kind]["spec"]["template"]["spec"]


def get_service_container(kind):
    pod = get_pod_spec(kind)
    containers = pod["containers"] + pod.get("initContainers", [])
    (service_container,) = [container for container in containers if container["name"] == "rollout"]
    return service_container


def load_pod_settings(kind):
    """Return the service's settings in the workload `kind`, with placeholders for the values of its Secret."""
    container = get_service_container(kind)
    variables = {variable["name"]: variable.get("value", "postgresql://secret") for variable in container["env"]}
    if "envFrom" in container:
        variables["ROLLOUT_API_KEY"] = "secret"
    return load_container_settings(variables)


@pytest.fixture(scope="module")
def compose_services():
    """The resolved services of compose.yaml. The secrets contain characters that a URL would have to escape."""
    result = run_compose_config(**{name: f"@/{name}" for name in COMPOSE_SECRETS})
    assert result.returncode == 0, result.stderr
    assert not result.stderr
    return json.loads(result.stdout)["services"]


def test_image_runs_as_a_numeric_non_root_user():
    assert re.fullmatch(r"[1-9]\d*:[1-9]\d*", dict(parse_dockerfile_stages()[-1])["USER"])


@pytest.mark.skipif(not os.environ.get("ROLLOUT_TEST_IMAGE"), reason="ROLLOUT_TEST_IMAGE is not set")
@pytest.mark.timeout(900)
def test_image_serves_without_torch(tmp_path, postgres):
    tini_path = require_program("tini")
    build_stage, runtime_stage = parse_dockerfile_stages()
    instructions = dict(runtime_stage)
    prefix = tmp_path / "opt"
    run_build_stage(build_stage, tmp_path / "src", prefix)
    assert "No module named 'torch'" in run_command(prefix / "bin/python", "-c", "import torch").stderr

    engine_command = ["tests.support.fake_vllm_command", SMOLLM, "--logprobs-mode", "processed_logprobs"]
    with (
        cluster.start_server_process(tmp_path / "engine.log", "/health", *engine_command) as engine,
        cluster.reserve_port() as port,
    ):
        variables = {
            "PATH": f"{prefix}/bin:{Path(tini_path).parent}",
            "PYTHONPATH": "",
            "ROLLOUT_PORT": str(port),
            "ROLLOUT_MODEL": SMOLLM,
            "ROLLOUT_ENGINE": engine.url,
            "ROLLOUT_STORE": postgres.new_database(),
        }
        health_command = json.loads(instructions["HEALTHCHECK"].partition("CMD")[2])
        assert run_command(*health_command, env=variables).returncode == 1
        command = json.loads(instructions["ENTRYPOINT"]) + json.loads(instructions["CMD"])
        container = cluster.RestartableProcess(tmp_path / "service.log", *command, **variables)
        with cluster.start_process(container, signal.SIGTERM), Client(f"http://127.0.0.1:{port}") as client:
            container.wait_for(f"http://127.0.0.1:{port}/readyz")
            assert run_command(*health_command, env=variables).returncode == 0
            (group,) = client.rollout([{"prompt": "What is 1 + 1?", "env": "calculator", "args": {"answer": 2}}])
            assert_exact_logprobs(group.trajectories[0])
        assert container.popen.returncode == 0


def test_compose_publishes_only_nginx_on_loopback(compose_services):
    published_ports = [
        (name, port["host_ip"]) for name, service in compose_services.items() for port in service.get("ports", [])
    ]
    assert published_ports == [("nginx", "127.0.0.1")]


def test_compose_replicas_match_nginx_vllm_and_postgres(compose_services):
    upstreams = re.findall(r"server (\S+):(\d+)", (DEPLOY_DIRECTORY / "nginx.conf").read_text())
    replica_names = [name for name, service in compose_services.items() if "build" in service]
    assert [name for name, _ in upstreams] == replica_names
    for name, port in upstreams:
        variables = compose_services[name]["environment"]
        settings = load_container_settings(variables)
        assert settings.port == int(port)
        assert settings.model == compose_services["vllm"]["command"][0]
        assert settings.engine_api_key.get_secret_value() == compose_services["vllm"]["environment"]["VLLM_API_KEY"]
        assert variables["PGPASSWORD"] == compose_services["postgres"]["environment"]["POSTGRES_PASSWORD"]


def test_compose_vllm_accepts_weight_updates(compose_services):
    assert WEIGHT_UPDATE_VARIABLES.items() <= compose_services["vllm"]["environment"].items()
    assert WEIGHT_UPDATE_FLAGS.issubset(compose_services["vllm"]["command"])


@pytest.mark.parametrize("name", ["rollout-1", "rollout-2", "vllm"])
def test_compose_mounts_weights_root_at_its_host_path(compose_services, name):
    weights_root = str(load_container_settings(compose_services["rollout-1"]["environment"]).weights_root)
    mounts = [(volume["source"], volume["target"]) for volume in compose_services[name]["volumes"]]
    assert (weights_root, weights_root) in mounts


def test_compose_vllm_loads_the_api_key_middleware(compose_services):
    vllm = compose_services["vllm"]
    sources = {volume["target"]: Path(volume["source"]) for volume in vllm["volumes"]}
    assert "--middleware=rollout_vllm_auth.RequireApiKey" in vllm["command"]
    assert (sources[vllm["environment"]["PYTHONPATH"]] / "rollout_vllm_auth.py").is_file()


@pytest.mark.parametrize("name", ["rollout-1", "rollout-2"])
def test_compose_grace_period_exceeds_the_shutdown_time(compose_services, name):
    replica = compose_services[name]
    minutes, seconds = re.fullmatch(r"(?:(\d+)m)?(\d+)s", replica["stop_grace_period"]).groups(0)
    assert (
        60 * int(minutes) + int(seconds) > load_container_settings(replica["environment"]).drain_s + _SHUTDOWN_TIMEOUT_S
    )


@pytest.mark.parametrize("secret_name", COMPOSE_SECRETS)
def test_compose_has_no_default_for_a_secret(secret_name):
    result = run_compose_config(**{name: "provided" for name in COMPOSE_SECRETS if name != secret_name})
    assert result.returncode != 0
    assert f"{secret_name} is missing" in result.stderr


@pytest.mark.parametrize("kind", MANIFESTS)
def test_manifest_matches_the_kubernetes_schema(kind):
    version = kubernetes_validate.latest_version()
    kubernetes_validate.validate(MANIFESTS[kind], version, strict=True)
    invalid_manifest = MANIFESTS[kind] | {"spec": MANIFESTS[kind]["spec"] | {"typo": 1}}
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(invalid_manifest, version, strict=True)


@pytest.mark.parametrize("kind", WORKLOAD_KINDS)
def test_pod_grace_period_exceeds_the_shutdown_time(kind):
    container = get_service_container(kind)
    pre_stop_s = int(container["lifecycle"]["preStop"]["exec"]["command"][1]) if "lifecycle" in container else 0
    shutdown_s = pre_stop_s + load_pod_settings(kind).drain_s + _SHUTDOWN_TIMEOUT_S
    assert get_pod_spec(kind)["terminationGracePeriodSeconds"] > shutdown_s


@pytest.mark.parametrize("kind", WORKLOAD_KINDS)
def test_pod_disables_service_links(kind):
    assert get_pod_spec(kind)["enableServiceLinks"] is False


@pytest.mark.parametrize("kind", WORKLOAD_KINDS)
def test_pod_mounts_writable_home_and_temporary_directories(kind):
    """Loading a tokenizer writes to both, and the root file system is read-only."""
    mounts = get_service_container(kind)["volumeMounts"]
    writable_paths = {mount["mountPath"] for mount in mounts if not mount.get("readOnly")}
    assert {get_image_variables()["HOME"], "/tmp"} <= writable_paths


@pytest.mark.parametrize("kind", WORKLOAD_KINDS)
async def test_pod_probes_succeed_without_the_api_key(kind):
    container = get_service_container(kind)
    port = load_pod_settings(kind).port
    async with start_service(api_key="secret") as harness:
        for probe in [value for name, value in container.items() if name.endswith("Probe")]:
            if "httpGet" in probe:
                assert container["ports"] == [{"name": probe["httpGet"]["port"], "containerPort": port}]
                assert (await harness.http.get(probe["httpGet"]["path"])).status_code == 200
            else:
                code = probe["exec"]["command"][-1].replace(str(port), str(harness.http.base_url.port))
                assert (await asyncio.to_thread(run_command, sys.executable, "-c", code)).returncode == 0


def test_sidecar_vllm_accepts_weight_updates_only_on_loopback():
    (vllm,) = [container for container in get_pod_spec("Job")["initContainers"] if container["name"] == "vllm"]
    assert WEIGHT_UPDATE_VARIABLES.items() <= {(variable["name"], variable["value"]) for variable in vllm["env"]}
    assert {*WEIGHT_UPDATE_FLAGS, "--host=127.0.0.1"}.issubset(vllm["command"])
    assert not get_pod_spec("Job").get("hostNetwork")


def test_sidecar_containers_share_weights_root():
    pod = get_pod_spec("Job")
    for container in pod["initContainers"] + pod["containers"]:
        mount_paths = {mount["name"]: Path(mount["mountPath"]) for mount in container["volumeMounts"]}
        assert mount_paths["weights"] == load_pod_settings("Job").weights_root


def test_service_disruption_budget_and_autoscaler_select_the_deployment():
    deployment = MANIFESTS["Deployment"]
    labels = deployment["spec"]["template"]["metadata"]["labels"]
    assert deployment["spec"]["selector"] == {"matchLabels": labels}
    assert MANIFESTS["Service"]["spec"]["selector"] == labels
    assert MANIFESTS["PodDisruptionBudget"]["spec"]["selector"] == {"matchLabels": labels}
    assert MANIFESTS["HorizontalPodAutoscaler"]["spec"]["scaleTargetRef"]["name"] == deployment["metadata"]["name"]


async def test_nginx_forwards_requests_unchanged_to_the_live_replica(tmp_path):
    async with start_service(api_key="secret") as harness:
        with (
            cluster.reserve_port() as closed_port,
            cluster.start_nginx(tmp_path / "log", [closed_port, harness.http.base_url.port]) as url,
        ):
            async with AsyncClient(url, "test", api_key="secret", patience_s=0) as client:
                for task_id in ("a/b", "..", "a//b?c#d", "x/stream", "é %41"):
                    await client.submit([{"id": task_id, "prompt": "Go.", "metadata": {"large": "x" * 2**21}}])
                    assert (await client.task(task_id, wait_s=30)).group.task_id == task_id
            async with httpx.AsyncClient(base_url=url, timeout=30) as http:
                assert (await http.get("/v1/runs")).status_code == 401
                headers = {"authorization": "Bearer secret", "last-event-id": "5"}
                async with http.stream("GET", "/v1/runs/test/stream", headers=headers) as stream:
                    assert await anext(stream.aiter_lines()) == ": heartbeat"  # nginx does not buffer the stream.


async def test_nginx_retries_a_get_but_not_a_post_after_a_disconnect(tmp_path):
    received_methods = []

    async def read_and_disconnect(reader, writer):
        received_methods.append((await reader.readline()).split()[0])
        writer.close()

    async with (
        await asyncio.start_server(read_and_disconnect, "127.0.0.1") as first_server,
        await asyncio.start_server(read_and_disconnect, "127.0.0.1") as second_server,
    ):
        ports = [server.sockets[0].getsockname()[1] for server in (first_server, second_server)]
        with cluster.start_nginx(tmp_path / "log", ports) as url:
            async with httpx.AsyncClient(base_url=url) as http:
                responses = [await http.post("/v1/runs/a/tasks", json={}), await http.get("/v1/runs/a.html")]
    assert received_methods == [b"POST", b"GET", b"GET"]
    for response in responses:
        assert response.status_code == 502
        assert response.headers["content-type"] == "application/json"
        assert response.json()["error"]["code"] == "no_replica"


@pytest.mark.parametrize("excess_bytes", [0, 1])
def test_nginx_body_limit_equals_max_body_bytes(tmp_path, excess_bytes):
    size = Settings.model_fields["max_body_bytes"].default + excess_bytes
    request = f"POST /v1/runs/a/tasks HTTP/1.1\r\nHost: a\r\nExpect: 100-continue\r\nContent-Length: {size}\r\n\r\n"
    with (
        cluster.reserve_port() as closed_port,
        cluster.start_nginx(tmp_path / "log", [closed_port]) as url,
        socket.create_connection(("127.0.0.1", httpx.URL(url).port), 30) as connection,
    ):
        connection.sendall(request.encode())
        response = connection.recv(4096)
    if excess_bytes:
        assert b" 413 " in response
        assert b'"too_large"' in response
    else:
        assert b" 100 " in response


def test_slurm_job_serves_its_trainer_and_exits_with_it(tmp_path):
    for name, script in SLURM_STUB_SCRIPTS.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    with cluster.reserve_port() as engine_port, cluster.reserve_port() as service_port:
        variables = {
            "PATH": f"{tmp_path}:{Path(sys.executable).parent}:{os.environ['PATH']}",
            "SLURM_JOB_NODELIST": "two",
            "SLURM_GPUS_ON_NODE": "8",
            "ENGINE_PORT": str(engine_port),
            "ROLLOUT_WEIGHTS_ROOT": str(tmp_path / "weights"),
            "ROLLOUT_PORT": str(service_port),
        }
        command = ["bash", DEPLOY_DIRECTORY / "slurm.sbatch", SMOLLM, "python", "-c", TRAINER_SOURCE, "two $words"]
        job = cluster.RestartableProcess(tmp_path / "log", *command, **variables)
        with cluster.start_process(job, signal.SIGTERM):
            assert job.popen.wait(240) == 7, job.log.read_text()
        assert "trained on ok ['two $words'] 48" in job.log.read_text()
        assert "weights_root exists: True" in job.log.read_text()
        assert "loaded middleware RequireApiKey" in job.log.read_text()
        for argument in (*WEIGHT_UPDATE_FLAGS, *map("=".join, WEIGHT_UPDATE_VARIABLES.items())):
            assert argument in job.log.read_text()
        for port in (engine_port, service_port):
            assert cluster.get_http_status(f"http://127.0.0.1:{port}/healthz") is None


def test_slurm_script_passes_shellcheck():
    result = run_command(require_program("shellcheck"), DEPLOY_DIRECTORY / "slurm.sbatch")
    assert result.returncode == 0, result.stdout
