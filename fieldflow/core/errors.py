"""The ways in which a run ends early."""


class InputError(ValueError):
    """Bad input. The message names the key or file, the cause and the fix."""


class Outdated(InputError):
    """A checkpoint of an earlier release cannot be continued, so its stage must begin again."""


class Stopped(RuntimeError):
    """A signal, the time limit or a failed write stopped the run. `resume` continues it."""


class Interrupted(BaseException):
    """A signal ends the work wherever it is. It reaches the caller of a run as `Stopped`.

    Like KeyboardInterrupt, it is not an Exception, so that `except Exception` lets it through.
    """
