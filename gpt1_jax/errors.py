"""The two ways in which a command fails without a traceback."""


class UserError(ValueError):
    """A mistake in what the user gave us. The message names the cause and the mend."""


class RunError(RuntimeError):
    """A run that could not go on: it diverged, or its checkpoint could not be written."""
