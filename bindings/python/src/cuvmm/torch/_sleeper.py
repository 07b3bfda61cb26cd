"""Sleep for modules and optimizers that were not built in a pool."""

import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, NamedTuple

from .._arguments import as_choice
from .._devices import trim
from .._errors import AsleepError, CaptureConflictError, InvalidArgumentError
from .._pools import Pool
from ._install import require_installed


class _Part(NamedTuple):
    """A storage on a device."""

    name: str
    storage: Any
    is_buffer: bool


class _Home(NamedTuple):
    pool: Pool
    address: int
    sleeper: Callable[[], object]


# A pool must outlast its Sleeper while it has tensors.
_homes: "weakref.WeakKeyDictionary[Any, _Home]" = weakref.WeakKeyDictionary()


class Sleeper:
    """Gives back the device memory of modules and optimizers for a while.

    Making one moves their parameters, buffers and state into pools, so it must come before any
    graph is captured. From then on their addresses stay. Gradients are left alone.
    """

    __module__ = "cuvmm.torch"

    def __init__(self, *owners: Any) -> None:
        import torch

        require_installed()
        kinds = torch.nn.Module, torch.optim.Optimizer
        if not owners or not all(isinstance(owner, kinds) for owner in owners):
            given = ", ".join(type(owner).__name__ for owner in owners) or "nothing"
            raise TypeError(f"a Sleeper takes modules and optimizers, and was given {given}")
        self._modules = [it for it in owners if isinstance(it, torch.nn.Module)]
        self._optimizers = [it for it in owners if isinstance(it, torch.optim.Optimizer)]
        # By device, and by whether it has the buffers.
        self._pools: dict[tuple[int, bool], Pool] = {}
        self._guards: list[Any] = []

        parts = self._outside(self._parts())
        if not all(map(_can_move, parts)):
            raise CaptureConflictError(
                "a graph may use the addresses that a Sleeper would change: make it before any "
                "graph is captured, or after those have been deleted"
            )
        self._move(parts)
        for optimizer in self._optimizers:
            self._follow(optimizer)

    def sleep(self, contents: Literal["save", "discard"] = "save") -> None:
        """Waits for the device, and gives the memory back.

        With "discard", the parameters and the optimizers' state are undefined after waking.
        Buffers are always saved, since a checkpoint may not have them.
        """
        as_choice(contents, "contents", {"save": 0, "discard": 0})
        if not self.is_asleep:
            parts = self._outside(self._parts())
            self._move([part for part in parts if _can_move(part)])
            if left := [part.name for part in parts if not _can_move(part)]:
                why = "came after the Sleeper was made, and a graph may use them"
                warnings.warn(
                    f"{len(left)} tensors, such as {left[0]}, stay awake: they {why}", stacklevel=2
                )
        try:
            for (device, is_buffer), pool in self._pools.items():
                pool.sleep("save" if is_buffer else contents)
                trim(device=device)
        finally:
            self._guard()

    def wake(self) -> None:
        """Gets the memory back. After a `torch.OutOfMemoryError` it can be called again."""
        for pool in self._pools.values():
            pool.wake()
        self._guard()

    def release_host_memory(self) -> int:
        """Frees the pinned memory that a sleep has left for the next, and says how many bytes."""
        return sum(pool.release_host_memory() for pool in self._pools.values())

    @property
    def is_asleep(self) -> bool:
        """Whether any of the memory is away."""
        return any(pool.is_asleep for pool in self._pools.values())

    def _parts(self) -> Iterator[_Part]:
        for module in self._modules:
            for name, buffer in module.named_buffers():
                yield from _parts_of(buffer, name, is_buffer=True)
        for module in self._modules:
            for name, parameter in module.named_parameters():
                yield from _parts_of(parameter, name, is_buffer=False)
        for optimizer in self._optimizers:
            yield from _parts_of_states(optimizer.state.values())

    def _outside(self, parts: Iterator[_Part]) -> list[_Part]:
        """Those that are not in its pools yet, each once. It refuses any that can't be moved."""
        import torch

        found: dict[Any, _Part] = {}
        for part in parts:
            home = _homes.get(part.storage)
            owner = home.sleeper() if home and home.address == part.storage.data_ptr() else None
            if owner is self:
                continue
            if owner is not None:
                raise InvalidArgumentError(
                    f"{part.name} belongs to another Sleeper: delete that first"
                )
            if not (
                part.storage.resizable() and torch._C._has_Standard_Deleter(part.storage._cdata)
            ):
                why = "its memory is another library's, or is shared with another process"
                raise InvalidArgumentError(f"{part.name} can't be moved, since {why}: clone it")
            found.setdefault(part.storage, part)
        return list(found.values())

    def _move(self, parts: list[_Part]) -> None:
        """A storage is moved in place, so views, ties and references to it stay good."""
        import torch

        devices = {part.storage.device.index for part in parts}
        for device in devices:
            torch.cuda.synchronize(device)
        for _, storage, is_buffer in parts:
            device = storage.device.index
            if (pool := self._pools.get((device, is_buffer))) is None:
                name = "Sleeper's buffers" if is_buffer else "Sleeper"
                pool = self._pools[device, is_buffer] = Pool(name, device=device)
            # The copy reads the old block on this stream, which may not be the block's own.
            whole = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
            whole.record_stream(torch.cuda.current_stream(device))
            with torch.cuda.device(device), pool.use():
                storage.resize_(storage.nbytes())
            _homes[storage] = _Home(pool, storage.data_ptr(), weakref.ref(self))
        for device in devices:
            torch.cuda.synchronize(device)

    def _follow(self, optimizer: Any) -> None:
        """Moves new state as soon as it is made, when no graph can be using it yet."""
        import torch

        sleeper, known = weakref.ref(self), set(map(id, optimizer.state))

        @torch.compiler.disable  # type: ignore[untyped-decorator]
        def move_new_state(optimizer: Any) -> None:
            new = [state for key, state in optimizer.state.items() if id(key) not in known]
            known.clear()
            known.update(map(id, optimizer.state))
            own = sleeper()
            if own and not own.is_asleep and not torch.cuda.is_current_stream_capturing():
                own._move(own._outside(_parts_of_states(new)))

        def after_loading(optimizer: Any) -> None:
            known.clear()
            move_new_state(optimizer)

        def after_a_step(optimizer: Any, *_: Any) -> None:
            if len(optimizer.state) != len(known):
                move_new_state(optimizer)

        optimizer.register_load_state_dict_post_hook(after_loading)
        optimizer.register_step_post_hook(after_a_step)

    def _guard(self) -> None:
        """A kernel on a sleeping tensor would end the context, so the usual ways to one raise."""
        while self._guards:
            self._guards.pop().remove()
        if self.is_asleep:
            for module in self._modules:
                self._guards.append(module.register_forward_pre_hook(self._refuse, prepend=True))
                self._guards.append(module.register_load_state_dict_pre_hook(self._refuse))
            self._guards += [it.register_step_pre_hook(self._refuse) for it in self._optimizers]

    def _refuse(self, *_: Any) -> None:
        raise AsleepError("its Sleeper is asleep: call wake() first")


def _can_move(part: _Part) -> bool:
    return not require_installed().cuvmm_torch_may_have_graphs(part.storage.device.index)


def _parts_of_states(states: Iterable[Any]) -> Iterator[_Part]:
    return _parts_of(list(states), "the optimizer's state", is_buffer=False)


def _parts_of(value: Any, name: str, *, is_buffer: bool) -> Iterator[_Part]:
    import torch

    inner: Any = []
    if isinstance(value, dict):
        inner = value.values()
    elif isinstance(value, list | tuple):
        inner = value
    elif hasattr(value, "__tensor_flatten__"):
        # A subclass such as DTensor has its data in other tensors.
        inner = [getattr(value, field) for field in value.__tensor_flatten__()[0]]
    elif isinstance(value, torch.Tensor) and value.is_cuda and value.layout == torch.strided:
        storage = value.untyped_storage()
        if storage.nbytes() > 0:
            yield _Part(name, storage, is_buffer)
    for each in inner:
        yield from _parts_of(each, name, is_buffer=is_buffer)
