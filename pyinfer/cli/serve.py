"""`pyinfer serve`."""

import argparse
import os
import socket
import sys
from pathlib import Path
from typing import Any

from ..errors import InputError
from .shared import MODEL_HELP, add_command, add_load_options, load_model


def add_commands(commands: Any) -> None:
    parser = add_command(commands, "serve", serve)
    parser.add_argument("model", help=MODEL_HELP)
    parser.add_argument(
        "--host", default="127.0.0.1", help="any but a loopback address needs a key (default: 127.0.0.1)"
    )
    parser.add_argument("--port", type=int, default=8080, help="0 picks a free one (default: 8080)")
    parser.add_argument("--api-key", help="what clients must give (default: PYINFER_API_KEY, which `ps` doesn't show)")
    add_load_options(parser)


def _name_of(source: str) -> str:
    """Clients don't learn where a model is kept."""
    path = Path(source).expanduser()
    if path.is_file():
        return path.stem
    return path.name if path.exists() else source


def serve(options: argparse.Namespace) -> None:
    """Serve a model over HTTP, with OpenAI's API."""
    try:
        import uvicorn

        from ..server.app import create_app
        from ..server.refusals import is_loopback
    except ImportError as error:
        raise InputError(f'serving needs {error.name}, which comes with the "server" extra') from None
    key, on_loopback = options.api_key or os.environ.get("PYINFER_API_KEY"), is_loopback(options.host)
    if not (on_loopback or key):
        raise InputError(f"serving on {options.host} needs an API key: give --api-key, or set PYINFER_API_KEY")
    if not 0 <= options.port <= 65535:
        raise InputError(f"the port must be from 0 to 65535, not {options.port}")
    family = socket.AF_INET6 if ":" in options.host else socket.AF_INET
    with (
        socket.create_server((options.host, options.port), family=family) as listener,
        load_model(options.model, options) as model,
    ):
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # which its connections inherit
        name = _name_of(options.model)
        app = create_app(model, name=name, api_key=key, on_loopback=on_loopback)
        host = f"[{options.host}]" if ":" in options.host else options.host
        print(
            f"Serving {name} on {model.device} at http://{host}:{listener.getsockname()[1]}",
            file=sys.stderr,
            flush=True,
        )
        uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=1)).run([listener])
