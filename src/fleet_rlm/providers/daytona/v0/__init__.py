"""The `daytona-v0` provider, on the 0.x API of the `daytona-sdk` package."""

from fleet_rlm.providers.daytona.v0.provider import DaytonaV0Provider

__all__ = ["DaytonaV0Provider"]
