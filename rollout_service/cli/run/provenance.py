"""What generated the groups of an output file. Their scores are reused only while it is unchanged."""

from collections.abc import Mapping
from typing import NamedTuple

from rollout_client import AsyncClient, ServiceError, Unreachable

from ...errors import SetupError

_RETRY_TIMEOUT_S = 3


class Provenance(NamedTuple):
    """The weights and environments that would run a task now. `version` is None on a temporary service."""

    weights_fingerprint: str | None
    environment_fingerprints: Mapping[str, str | None]
    version: int | None = None


async def fetch_provenance(url: str, api_key: str | None, policy_name: str) -> Provenance:
    """Return the provenance of the groups that the service at `url` samples from the policy `policy_name`."""
    try:
        async with AsyncClient(url, api_key=api_key, patience_s=_RETRY_TIMEOUT_S) as client:
            policies = {policy.name: policy for policy in await client.policies()}
            environments = await client.list_environments()
    except Unreachable as error:
        raise SetupError(f"{error}; check --url, and that the service is running") from None
    except ServiceError as error:
        raise SetupError(f"{url}: {error}; check --url and --api-key") from None
    if policy_name not in policies:
        raise SetupError(f"--policy: {url} has no policy named {policy_name!r} (known: {', '.join(policies)})")
    fingerprints = {environment["name"]: environment.get("fingerprint") for environment in environments}
    return Provenance(policies[policy_name].fingerprint, fingerprints, policies[policy_name].version)
