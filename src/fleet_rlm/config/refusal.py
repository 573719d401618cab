"""Our errors are DSPy's, and good settings should load without importing it."""


def refusal(message: str) -> Exception:
    """A `ConfigurationError` to raise."""
    from fleet_rlm.errors import ConfigurationError

    return ConfigurationError(message)
