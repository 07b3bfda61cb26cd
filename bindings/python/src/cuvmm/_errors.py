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
