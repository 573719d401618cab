"""The `daytona-v0` provider, on the 0.x API of the `daytona-sdk` package."""

from importlib.util import find_spec

from fleet_rlm.errors import ConfigurationError

if not find_spec("daytona_sdk"):
    raise ConfigurationError('The provider daytona-v0 needs the extra v0. In a clone: pip install ".[v0]"')
