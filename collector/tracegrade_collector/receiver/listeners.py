"""The sockets that the collector listens on."""

import errno
import ipaddress
import socket
import ssl

from tracegrade.errors import ConfigError
from tracegrade_collector.settings import Address, Settings
from tracegrade_collector.system.tuning import raise_file_limit

_MAX_FOR_SENDERS = 30_000  # each connection takes memory too


def connection_cap(thirds: int) -> int:
    """So many thirds of the files that senders may have. The journal, the exporter and the workers need the rest."""
    files = raise_file_limit()
    for_senders = min(files - max(files // 4, 64), _MAX_FOR_SENDERS)
    return thirds * max(for_senders // 3, 4)


def bind(address: Address, variable: str) -> list[socket.socket]:
    """One socket for each of the host's addresses."""
    sockets: list[socket.socket] = []
    try:
        for host in sorted(resolve(address.host)):
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            try:
                sockets.append(socket.create_server((host, address.port), family=family, dualstack_ipv6=host == "::"))
            except OSError as error:
                if not (sockets and error.errno in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT)):  # IPv6 is off
                    raise
    except (OSError, ValueError) as error:
        for opened in sockets:
            opened.close()
        taken = getattr(error, "errno", None) == errno.EADDRINUSE
        cause = "the port is already in use. Stop what uses it (Jaeger's OTLP ports are ours too)" if taken else error
        raise ConfigError(f"Cannot listen on {address}: {cause}, or change {variable}.") from None
    return sockets


def resolve(host: str) -> set[str]:
    if host.lower() == "localhost":
        return {"127.0.0.1", "::1"}
    return {str(found[4][0]) for found in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)}


def is_loopback(address: Address) -> bool:
    return all(ipaddress.ip_address(host).is_loopback for host in resolve(address.host))


def reaches(target: Address, listener: Address) -> bool:
    """Whether a connection to `target` would arrive at our own `listener`."""
    if target.port != listener.port:
        return False
    try:
        targets, ours = resolve(target.host), resolve(listener.host)
    except OSError:
        return False
    anywhere = {"0.0.0.0", "::"}
    if targets & anywhere:
        targets |= resolve("localhost")
    return any(map(_is_local, targets)) if ours & anywhere else bool(targets & ours)


def _is_local(host: str) -> bool:
    try:
        socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError:
        return False
    return True


def tls_context(settings: Settings) -> ssl.SSLContext | None:
    if not settings.tls_certificate:
        return None
    try:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(settings.tls_certificate, settings.tls_key, password="")
        if settings.tls_client_ca:
            context.load_verify_locations(settings.tls_client_ca)
            # The handler requires it, so that the health probes need no certificate.
            context.verify_mode = ssl.CERT_OPTIONAL
    except OSError as error:
        raise ConfigError(
            f"Cannot load the TRACEGRADE_TLS_ files ({error}). They must be PEM, and the key must be the "
            "certificate's own, without a password."
        ) from None
    return context
