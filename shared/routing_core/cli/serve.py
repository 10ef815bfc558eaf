"""`routing serve`"""

from typing import Any

from routing_core.cli.arguments import DEFAULT_MODEL, add_options
from routing_core.options import API_KEY_VARIABLE, LocalOptions, ServeOptions


def add_to(commands: Any) -> None:
    parser = commands.add_parser("serve", help="serve a local model with OpenAI's API")
    parser.add_argument(
        "--host", default="127.0.0.1", help="any but loopback needs an API key (default: 127.0.0.1)"
    )
    parser.add_argument("--port", type=int, default=8000, help="(default: 8000)")
    add_options(parser, ServeOptions, "limits")
    add_options(parser, LocalOptions, "the model, and each request's defaults", skip=("base_url", "api_key"))
    parser.set_defaults(command=serve)


def serve(host: str, port: int, **given: Any) -> None:
    from routing_core.serving.app import create_app, is_loopback, key_of

    limits = ServeOptions(**ServeOptions.take_from(given))
    if not (is_loopback(host) or key_of(limits)):
        raise ValueError(
            f"--host {host} is open to other machines, so it needs an API key. Set {API_KEY_VARIABLE}."
        )
    if not 0 <= port < 2**16:
        raise ValueError(f"--port {port} is not from 0 to 65535.")
    app = create_app(LocalOptions(**{"model": DEFAULT_MODEL, **given}), limits)

    import uvicorn

    uvicorn.run(app, host=host, port=port, proxy_headers=False)
