"""Request and connection limits derived from the process's file descriptor limit."""

import resource
import sys
from contextlib import suppress

_RESERVED_DESCRIPTORS = 64  # for the event loop, the store, captures and engine checks
SPARE_CONNECTIONS = 64  # beyond one per request, for health probes and error responses


def raise_descriptor_limit() -> None:
    """Raise the soft `RLIMIT_NOFILE`, usually 1,024, to the hard limit."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def get_descriptor_limit() -> int:
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return sys.maxsize if soft == resource.RLIM_INFINITY else soft


def count_required_descriptors(request_count: int) -> int:
    """Return the descriptors needed for `request_count` requests, each with a client and an engine socket."""
    return 2 * request_count + _RESERVED_DESCRIPTORS + SPARE_CONNECTIONS


def compute_request_limit(max_requests: int) -> int:
    """Return `max_requests`, reduced to what the descriptor limit allows: 448 for a limit of 1,024."""
    return max(1, min(max_requests, (get_descriptor_limit() - count_required_descriptors(0)) // 2))


def compute_connection_limit(request_count: int) -> int:
    """Return the client connection limit, after reserving engine sockets for `request_count` requests."""
    return max(get_descriptor_limit() - _RESERVED_DESCRIPTORS - request_count, request_count + 1)
