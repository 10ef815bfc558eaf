"""The same application as a Ray Serve deployment."""

from typing import Any

from routing_core.extras import require
from routing_core.options import LocalOptions, ServeOptions
from routing_core.serving.app import create_app


def build(arguments: dict[str, Any]) -> Any:
    """`arguments` are the options of `routing serve`. Each replica loads the model for itself."""
    require("ray.serve", "ray")
    from ray import serve

    given = dict(arguments)
    limits = ServeOptions(**ServeOptions.take_from(given))
    options = LocalOptions(**given)
    # Ray's default of five requests to a replica would leave the scheduler little to merge.
    deployment = serve.deployment(
        name="routing", max_ongoing_requests=limits.limit_queue, max_queued_requests=limits.limit_queue
    )
    return deployment(serve.ingress(lambda: create_app(options, limits))()).bind()
