"""The `rollout serve` command."""

import gc

from .options import ServiceOptions, add_service_options


@add_service_options
def serve_command(options: ServiceOptions) -> None:
    """Start the service, which accepts tasks over HTTP and streams groups of trajectories.

    It runs until it receives SIGINT or SIGTERM. A second signal stops it immediately.
    """
    gc.disable()  # The imports create many objects and no garbage. `run_service` enables the collector again.
    from .process import run_service

    run_service(options.load_settings())
