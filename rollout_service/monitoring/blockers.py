"""Explains why a run with pending tasks cannot progress, for the API, the log and `rollout status` alike."""

from ..backends import GenerationBackend
from ..policy.gate import PolicyRegistry
from ..store.alerts import RunProgress


def describe_blocker(run: RunProgress, policies: PolicyRegistry, backend: GenerationBackend) -> str | None:
    """Return what prevents the pending tasks of `run` from finishing, and the remedy, or None if nothing does."""
    if not run.pending:
        return None
    policy = next((policy for policy in policies if policy.name == run.policy), None)
    engines = backend.get_status().engines
    if policy and policy.paused:
        return f"policy {run.policy!r} is paused at version {policy.version}, until resume is called"
    if policies.is_lease_expired:
        return "this replica's lease in the store has expired"
    if not backend.can_serve(run.policy):
        cause = "GET /v1/policies says why" if engines else "POST an engine to /v1/engines"
        for engine in reversed(engines):
            if engine.problem or engine.weight_problem:
                cause = f"{engine.name}: {engine.problem or engine.weight_problem}"
        return f"no engine is up and holds the weights of policy {run.policy!r}; {cause}"
    serving = [engine for engine in engines if run.policy in engine.policy_names]
    if serving and all(engine.is_paused for engine in serving):
        return f"{serving[0].name} has been paused directly, and must be resumed in the same way"
    if serving and all(engine.request_problem for engine in serving):
        return f"{serving[0].name}: {serving[0].request_problem}"
    if run.waits_for_ack:
        return "its unacknowledged groups have reached max_ahead or max_unacked_bytes; read and ack them"
    return None
