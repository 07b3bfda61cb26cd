"""Memory that is kept apart: for graphs, to sleep, or to be shared."""

import contextlib
from collections.abc import Callable, Iterator
from ctypes import c_int, c_size_t, c_uint64
from typing import Literal, NoReturn

from ._arguments import SIZE_MAX, as_choice, as_device, as_stream, as_text, as_unsigned
from ._library import check, ending, library, settle, visit_stats
from ._scopes import scope

_EXPORTABLE, _KEEP_IN_PLACE = 1, 8
_RDMA = {None: 0, "required": 2, "preferred": 4}
_CONTENTS = {"save": 1, "discard": 2}


class Pool:
    """Blocks with chunks of their own. `limit` is the most physical bytes that it may hold.

    It is closed when it is collected, unless it has captured a graph, which may outlive it. Live
    blocks outlast it. If it ends asleep, they have no memory and can only be freed.
    """

    __module__ = "cuvmm"

    def __init__(
        self,
        name: str,
        *,
        device: int | None = None,
        exportable: bool = False,
        rdma: Literal["required", "preferred"] | None = None,
        keep_in_place: bool = False,
        limit: int | None = None,
    ) -> None:
        flags = as_choice(rdma, "rdma", _RDMA)
        flags |= (_EXPORTABLE if exportable else 0) | (_KEEP_IN_PLACE if keep_in_place else 0)
        most, handle = SIZE_MAX if limit is None else as_unsigned(limit, "a limit"), c_uint64()
        text = as_text(name, "a pool's name")
        check(library().cuvmm_pool_create(as_device(device), text, flags, most, handle))
        self._own(name, handle.value)

    def _own(self, name: str, handle: int) -> None:
        self._name, self._handle, self._is_closed = name, handle, False
        self._ending = ending(self, library().cuvmm_pool_destroy, handle)

    @contextlib.contextmanager
    def use(self) -> Iterator[None]:
        """Sends this thread's allocations on the pool's device to the pool.

        In a coroutine it takes only those of the task, and of the tasks that it starts. It goes on
        across `yield`. Those in a capture still go to the capture's pool.

        For PyTorch, `cuvmm.torch.use_pool` also keeps cuBLAS's workspaces out.
        """
        with scope(library().cuvmm_python_use, self._handle):
            yield

    @contextlib.contextmanager
    def capture(self, stream: object) -> Iterator[None]:
        """Goes around the beginning and the end of a capture on `stream` that is not PyTorch's."""
        check(library().cuvmm_pool_begin_capture(self._handle, as_stream(stream)))
        self._ending.detach()
        try:
            yield
        finally:
            if not self._is_closed:
                check(library().cuvmm_pool_end_capture(self._handle))

    def sleep(self, contents: Literal["save", "discard"] = "save") -> None:
        """Waits for the device, and gives the physical memory back. The addresses stay.

        Until `wake`, its blocks can be freed, and nothing else may touch them.
        """
        settle()
        check(library().cuvmm_pool_sleep(self._handle, as_choice(contents, "contents", _CONTENTS)))

    def wake(self) -> None:
        """Gets the memory back, with any contents that were saved. A failure loses nothing."""
        check(library().cuvmm_pool_wake(self._handle))

    def release_host_memory(self) -> int:
        """Frees the pinned memory that a sleep has left for the next, and says how many bytes."""
        return self._released_by(library().cuvmm_pool_release_host_memory)

    def trim(self) -> int:
        """Gives back its free chunks, even if it is kept in place, and says how many bytes."""
        return self._released_by(library().cuvmm_pool_trim)

    def stats(self) -> dict[str, int]:
        """Its own statistics, under names such as `reserved_bytes.peak`."""
        return visit_stats(library().cuvmm_pool_visit_stats, self._handle)

    @property
    def name(self) -> str:
        """What errors and snapshots call it."""
        return self._name

    @property
    def device(self) -> int:
        """The device that its memory is on."""
        return self._describe()[0]

    @property
    def is_asleep(self) -> bool:
        """Whether it has been put to sleep and not woken."""
        return bool(self._describe()[1])

    @property
    def is_rdma_capable(self) -> bool:
        """Whether its new chunks are RDMA-capable. If that was only preferred, it may end."""
        return bool(self._describe()[2])

    def close(self) -> None:
        """Ends the pool. Graphs from `capture` must not run again.

        Launches may still be queued on streams that have allocated or been recorded.
        """
        self._give_up(library().cuvmm_pool_destroy)

    def abandon(self) -> None:
        """Like `close`, when launches may be queued on any stream.

        The next trim or shortage waits for the whole device, and only then takes the memory back.
        """
        self._give_up(library().cuvmm_pool_abandon)

    def __repr__(self) -> str:
        return f"<cuvmm.Pool {self.name!r}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a pool can't be copied or pickled")

    def _describe(self) -> list[int]:
        answers = c_int(), c_int(), c_int()
        check(library().cuvmm_pool_describe(self._handle, *answers))
        return [answer.value for answer in answers]

    def _released_by(self, function: Callable[[int, c_size_t], int]) -> int:
        released = c_size_t()
        check(function(self._handle, released))
        return released.value

    def _give_up(self, function: Callable[[int], int]) -> None:
        if not self._is_closed:
            self._is_closed = True
            self._ending.detach()
            check(function(self._handle))


@contextlib.contextmanager
def outside_pools() -> Iterator[None]:
    with scope(library().cuvmm_python_use, 0):
        yield


def adopt(name: str, handle: int) -> Pool:
    """For a handle that nothing else will end."""
    pool = Pool.__new__(Pool)
    pool._own(name, handle)
    return pool
