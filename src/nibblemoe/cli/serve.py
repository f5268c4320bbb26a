"""`nibblemoe serve`: one model behind OpenAI's API."""

import ipaddress
import socket
from typing import Annotated

import typer

from nibblemoe.cli import models
from nibblemoe.cli.options import grouped, note, require

_TRANSFORMERS = (5, 27)  # whose server is built on, as pyproject.toml says


@grouped
def serve(
    options: models.DecodingOptions,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
) -> None:
    """Serve MODEL, and no other, by OpenAI's chat and completions API.

    Requests take turns, each at the speed of `generate`. For many users at once, use vLLM.

    \b
    Example:
      nibblemoe serve granite-nvfp4 --port 8000
    """
    require("serve", "serve", "transformers", "fastapi", "uvicorn", "openai")
    subject = models.Subject(options)
    tokenizer = subject.tokenizer()
    _check_transformers()
    from nibblemoe.integrations.transformers.serving.app import build_app, run
    from nibblemoe.integrations.transformers.serving.engine import Engine

    with _listen(host, port) as listener:  # first, so that a port in use is found before a long load
        address, port = listener.getsockname()[:2]
        if not ipaddress.ip_address(address).is_loopback:
            note(f"whoever can reach {address} can use the model: there is no key and no encryption")
        engine = Engine(options.model, subject.load(options.precision), tokenizer, subject.positions, options.compile)
        url = f"http://[{address}]:{port}/v1" if ":" in address else f"http://{address}:{port}/v1"
        run(build_app(engine), engine, listener, lambda: typer.echo(f"Serving {options.model} at {url}", err=True))


def _check_transformers() -> None:
    from transformers import __version__

    if tuple(map(int, __version__.split(".")[:2])) < _TRANSFORMERS:
        wanted = ".".join(map(str, _TRANSFORMERS))
        raise ImportError(f"serve needs transformers {wanted}, not {__version__}: in a clone, pip install '.[serve]'")


def _listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise OSError(f"cannot listen on {host}, port {port}: {error.strerror}; see --host and --port") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or a token would wait for the last one's receipt
    return listener
