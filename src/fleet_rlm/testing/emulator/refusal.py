"""How the emulator says no."""


class Refusal(Exception):
    """A request that Daytona would refuse, with one of its error codes. Each API words the reply its own way."""

    def __init__(self, code: str, message: str, **details: object) -> None:
        super().__init__(message)
        self.code = code
        self.details = details
