"""The coordinator as a program: `python -m gangline_coord`, which `gangline serve` also runs."""

import argparse
import asyncio
import errno
import gc
import os
import resource
import signal
import sys
from collections.abc import Callable, Sequence

import uvloop

from .protocol.access import read_token
from .protocol.messages import DEFAULT_PORT
from .server import child, logs, serve


def main(arguments: Sequence[str] | None = None, prog: str = "python -m gangline_coord") -> None:
    options = _parser(prog).parse_args(arguments)
    logs.configure(options.log_level, as_json=options.log_format == "json")
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    # Thousands of connections mean many long-lived objects. Each garbage collection would visit
    # them all and stall the event loop, so collections are made rare.
    gc.freeze()
    gc.set_threshold(50_000, 10, 10)
    if options.listener is not None:
        return child.run(
            options.listener, options.folder, options.head, options.trace, options.pinned
        )
    try:
        uvloop.run(_run(options, read_token(options.token_file)))
    except ValueError as error:
        sys.exit(f"{prog}: {error}")
    except OSError as error:
        why = error.strerror
        if error.errno == errno.EADDRINUSE:
            why = "the port is in use. Stop what holds it, or choose another with --port"
        sys.exit(f"{prog}: cannot listen on {options.host}:{options.port}: {why}")


async def _run(options: argparse.Namespace, token: str | None) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with serve(
        options.host,
        options.port,
        token=token,
        insecure=options.insecure,
        tls_cert=options.tls_cert,
        tls_key=options.tls_key,
    ) as address:
        print(f"listening on {address}", flush=True)
        await stop.wait()


def _parser(prog: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=prog,
        allow_abbrev=False,
        description="Run a coordinator. Its token comes from GANGLINE_TOKEN or --token-file.",
    )

    def option(name: str, default: str | None, kind: Callable[[str], object], text: str) -> None:
        # The variables have a prefix of their own, because GANGLINE_HOST is a member's setting
        # and Kubernetes sets GANGLINE_PORT for a service of that name.
        variable = "GANGLINE_SERVE_" + name.upper().replace("-", "_")
        parser.add_argument(
            f"--{name}",
            default=os.environ.get(variable) or default,
            type=kind,
            help=f"{text} [{variable}{f', default {default}' if default else ''}]",
            **({"nargs": "?", "const": True} if kind is _switch else {}),  # type: ignore[arg-type]
        )

    option("host", "127.0.0.1", str, "the address to listen on")
    option("port", str(DEFAULT_PORT), _port, "the port to listen on; 0 picks a free one")
    option("token-file", None, str, "a file that holds the token")
    option("tls-cert", None, str, "speak TLS, with this PEM certificate and its chain")
    option("tls-key", None, str, "the PEM key of that certificate, unless it is in the same file")
    option("insecure", "no", _switch, "listen beyond loopback without a token")
    option("log-format", "plain", _one_of("plain", "json"), "plain or json")
    option("log-level", "info", _one_of("info", "warning", "error"), "info, warning or error")
    # Only Gangline itself gives these, when it starts a coordinator for a job.
    for name, kind in (("--listener", int), ("--folder", str), ("--head", str), ("--trace", str)):
        parser.add_argument(name, type=kind, help=argparse.SUPPRESS)
    parser.add_argument("--pinned", action="store_true", help=argparse.SUPPRESS)
    return parser


def _port(text: str) -> int:
    if not (text.isdecimal() and int(text) < 65536):
        raise argparse.ArgumentTypeError(f"{text!r} is not a port from 0 to 65535")
    return int(text)


def _one_of(*choices: str) -> Callable[[str], str]:
    def check(text: str) -> str:
        if text.lower() not in choices:
            raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(choices)}")
        return text.lower()

    return check


def _switch(text: str) -> bool:
    return _one_of("1", "true", "yes", "0", "false", "no")(text) in ("1", "true", "yes")


if __name__ == "__main__":
    main()
