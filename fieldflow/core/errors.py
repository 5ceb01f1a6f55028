"""The error that users can fix themselves."""


class InputError(ValueError):
    """Bad input. The message names the key or file, the cause and the fix."""
