"""What concerns a whole device: its settings, its peers, and giving memory back."""

from ctypes import c_int, c_size_t

from ._arguments import SIZE_MAX, as_device, as_text, as_unsigned
from ._library import check, library, non_null, settle


def device_count() -> int:
    """How many devices there are. If none, this raises an error that says why."""
    count = c_int()
    check(library().cuvmm_device_count(count))
    return count.value


def trim(*, target: int = 0, device: int | None = None) -> int:
    """Gives memory back to the driver, and says how many bytes that was.

    It stops at `target` bytes held, and may wait for queued work. With no `device`, it does so
    on each.
    """
    target, released, total = as_unsigned(target, "a target"), c_size_t(), 0
    settle()
    for each in range(device_count()) if device is None else [as_device(device)]:
        check(library().cuvmm_trim(each, target, released))
        total += released.value
    return total


def rebalance(*, device: int | None = None) -> None:
    """Waits for the device, and then changes the memory behind live blocks, which stay as they are.

    Blocks that have overflowed come back, cold ones go to the host, and stranded memory is freed.
    No other thread may launch work meanwhile, and no library may have registered the memory
    unseen, as NCCL can. After a `DriverError`, call it again before any block is used.
    """
    settle()
    check(library().cuvmm_rebalance(as_device(device)))


def set_limit(size: int | None, *, device: int | None = None) -> None:
    """Sets the most bytes to hold on the device, for all hosts together. None is no limit."""
    limit = SIZE_MAX if size is None else as_unsigned(size, "a limit")
    check(library().cuvmm_set_limit(as_device(device), limit))


def configure(text: str, *, device: int | None = None) -> None:
    """Changes settings, from a text like that of CUVMM_CONF. If one is refused, none changes.

    The backend can be chosen only by the first call that uses the device.
    """
    check(library().cuvmm_configure(as_device(device), as_text(text, "the text of the settings")))


def configure_all(text: str, *, are_defaults: bool) -> None:
    """For every device, used or not, with no driver. Defaults give way to CUVMM_CONF."""
    check(library().cuvmm_python_configure(as_text(text, "the settings"), are_defaults))


def settings(device: int | None = None) -> str:
    """Every setting in force, as a text that `configure` takes."""
    return _text(library().cuvmm_settings(as_device(device)))


def ignored_settings(device: int | None = None) -> list[str]:
    """A sentence for each setting that was given and has no effect."""
    return _text(library().cuvmm_ignored_settings(as_device(device))).splitlines()


def fallback_reason(device: int | None = None) -> str | None:
    """Why the device's allocator is on its fallback, if it is."""
    return _text(library().cuvmm_fallback_reason(as_device(device))) or None


def allow_peer(device: int, peer: int) -> None:
    """Lets the kernels and copies of `peer` use all the memory of `device`, present and future."""
    check(library().cuvmm_allow_peer(as_device(device), as_device(peer)))


def _text(text: bytes | None) -> str:
    return non_null(text).decode()
