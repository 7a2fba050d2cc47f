"""The ways in which a command ends early without a traceback."""


class UserError(ValueError):
    """A mistake in what the user gave us. The message names the cause and the mend."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


class RunError(RuntimeError):
    """A run that could not go on: it diverged, or its checkpoint could not be written."""


class Interrupted(KeyboardInterrupt):
    """A run that a signal stopped, after it saved."""

    def __init__(self, message: str, signal: int) -> None:
        super().__init__(message)
        self.signal = signal
