"""The `daytona` provider, on the v2 API of the `daytona` package."""

from fleet_rlm.providers.daytona.v2.provider import DaytonaProvider

__all__ = ["DaytonaProvider"]
