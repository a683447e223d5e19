"""Joining a running Ray cluster from the command line."""

import logging
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import urlsplit

import click

_CONNECT_TIMEOUT_S = 5.0

address_option = click.option(
    "--address",
    envvar="RAY_ADDRESS",
    metavar="HOST:PORT",
    help="The Ray head's address. Default: RAY_ADDRESS, or the cluster on this machine.",
)


@contextmanager
def connected(address: str | None) -> Iterator[None]:
    """Be a driver of the cluster. It never starts one, and its errors are for a user to read."""
    address = address or "auto"
    if address != "auto":
        _check_reachable(address)
    import ray

    try:
        ray.init(address=address, logging_level=logging.ERROR, log_to_driver=False)
        yield
    except ConnectionError:
        raise click.ClickException(
            "found no running Ray cluster; run this on one of its nodes, "
            "or give its head with --address HOST:PORT"
        ) from None
    except ray.exceptions.RayError as error:
        raise click.ClickException(f"the cluster did not answer: {error}") from None
    finally:
        ray.shutdown()


def _check_reachable(address: str) -> None:
    """Ray itself retries a dead address for many minutes."""
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not (host and port) or address.startswith("http"):
        raise click.ClickException(
            f"address {address!r} is not the HOST:PORT of a Ray head "
            "(its port is usually 6379; the dashboard's does not work here)"
        )
    try:
        socket.create_connection((host, port), timeout=_CONNECT_TIMEOUT_S).close()
    except OSError as error:
        raise click.ClickException(f"no Ray cluster answers at {address}: {error}") from None
