"""The exceptions."""


class Error(RuntimeError):
    """A call failed. The allocator is as usable as before."""

    __module__ = "cuvmm"


class OutOfMemoryError(Error, MemoryError):
    """The request doesn't fit on the device or under the limit."""

    __module__ = "cuvmm"


class InvalidArgumentError(Error, ValueError):
    """A pointer, size, stream or setting is wrong."""

    __module__ = "cuvmm"


class UnavailableError(Error):
    """The driver or the device is missing or can't do it, or this is the child of a fork."""

    __module__ = "cuvmm"


class CaptureConflictError(Error):
    """A capture, or the lack of one, stands in the way."""

    __module__ = "cuvmm"


class DriverError(Error):
    """A driver call failed."""

    __module__ = "cuvmm"


class FileError(Error):
    """A file could not be written."""

    __module__ = "cuvmm"


class AsleepError(Error):
    """The pool must be woken first."""

    __module__ = "cuvmm"
