"""The two ways in which a run ends early."""


class InputError(ValueError):
    """Bad input. The message names the key or file, the cause and the fix."""


class Stopped(RuntimeError):
    """A signal, the time limit or a failed write stopped the run. `resume` continues it."""
