"""Real servers on loopback, for tests and benchmarks."""

from servers.control import Request, Server

__all__ = ["Request", "Server"]
