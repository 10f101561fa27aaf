"""What every kernel description provides. Template, tuner and loader all read the same object."""

from __future__ import annotations

import dataclasses
import functools
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, NamedTuple, Protocol, TypeVar

from tilewright.config import Settings
from tilewright.core.arguments import Address, Arguments
from tilewright.dtypes import DType, as_dtype
from tilewright.hardware import Arch, Gpu


class Problem(Protocol):
    """One checked piece of work, free of any array. It is hashable."""

    @property
    def op(self) -> str:
        """Whose kernels can take it."""

    @property
    def key(self) -> str:
        """All that its speed depends on, as the text under which measurements are kept."""

    @property
    def flops(self) -> int: ...

    @property
    def nbytes(self) -> int:
        """The least that it can read and write."""


class Cost(NamedTuple):
    """A modelled time, never a measured one."""

    seconds: float
    waves: float
    bound: str  # the resource that takes longest


class SlowPath(NamedTuple):
    """Why a problem misses the fast kernels, and what the caller can do about it."""

    kind: str  # the cause without its sizes, so that problems which differ only in those share one warning
    cause: str
    cure: str
    effect: str = "runs on a slow general kernel"


class Launch(NamedTuple):
    kernel: Kernel[Any]
    arguments: Arguments
    blocks: int
    cluster_blocks: int = 1


class Workspace:
    """Hands out a call's scratch memory."""

    ALIGNMENT = 256

    def __init__(self, slot: int) -> None:
        self.slot, self.nbytes = slot, 0

    def reserve(self, nbytes: int) -> Address:
        start = -(-self.nbytes // self.ALIGNMENT) * self.ALIGNMENT
        self.nbytes = start + nbytes
        return Address(self.slot, start)


P = TypeVar("P", bound=Problem)


@dataclass(frozen=True)
class Kernel(ABC, Generic[P]):
    """A variant: its fields are its free choices, and all else is derived from them."""

    op: ClassVar[str]
    template: ClassVar[str]
    arguments: ClassVar[type[Arguments]]

    arch: Arch

    @property
    @abstractmethod
    def name(self) -> str:
        """Symbol, file name, tuning key and test id."""

    @property
    @abstractmethod
    def threads(self) -> int: ...

    @property
    @abstractmethod
    def shared_bytes(self) -> int: ...

    @property
    def pdl(self) -> bool:
        """Programmatic dependent launch: it may start before the previous kernel ends, and waits for it."""
        return self.arch.capability >= (9, 0)

    @property
    def auxiliaries(self) -> tuple[Kernel[Any], ...]:
        """The other kernels that its launches may name. They ship with it."""
        return ()

    def violations(self) -> Iterator[str]:
        """Why it cannot be built."""
        if self.shared_bytes > self.arch.shared_bytes:
            yield f"needs {self.shared_bytes} B of shared memory; {self.arch} has {self.arch.shared_bytes}"

    @abstractmethod
    def refusals(self, problem: P) -> Iterator[str]:
        """Why it cannot take this problem."""

    @abstractmethod
    def cost(self, problem: P, gpu: Gpu) -> Cost: ...

    @abstractmethod
    def launches(self, problem: P, gpu: Gpu, workspace: Workspace) -> list[Launch]: ...

    def least_seconds(self, problem: P, gpu: Gpu) -> float:
        """A quick floor under `cost`, for any problem of its op. A first call skips those that cannot win."""
        return 0.0

    def slow_path(self, problem: P) -> SlowPath | None:
        """A general kernel says why the problem would need it. A fast one gives None."""
        return None

    def refusal(self, problem: P, gpu: Gpu) -> str | None:
        """The first reason why it cannot take this problem on this GPU."""
        if problem.op != self.op:
            return f"it is a {self.op} kernel"
        if self.shared_bytes > gpu.shared_bytes:
            return f"it needs {self.shared_bytes} B of shared memory and the GPU has {gpu.shared_bytes}"
        return next(self.refusals(problem), None)

    @functools.cached_property
    def settings(self) -> Settings:
        """Those that it has as attributes of the same names. The others keep their defaults."""
        own = (name for name in Settings._fields if name in vars(self) or hasattr(type(self), name))
        return Settings(**{name: getattr(self, name) for name in own})

    def resized(self, **sizes: int) -> Kernel[P]:
        """The variant with these tile sizes and stages, as far as they are free choices of its own."""
        free = sizes.keys() & {field.name for field in dataclasses.fields(self)}
        return dataclasses.replace(self, **{name: sizes[name] for name in free})  # type: ignore[arg-type]

    def to_json(self) -> dict[str, Any]:
        description: dict[str, Any] = _to_json(self)
        return description

    @staticmethod
    def from_json(description: dict[str, Any], arch: Arch) -> Kernel[Any]:
        kernel: Kernel[Any] = _from_json(description, arch)
        return kernel


def _to_json(value: Any) -> Any:
    """A choice is a number, a string, a dtype, a tuple of choices, or a frozen dataclass of choices."""
    if isinstance(value, Arch | DType):
        return {"arch" if isinstance(value, Arch) else "dtype": value.name}
    if dataclasses.is_dataclass(value):
        choices = {field.name: _to_json(getattr(value, field.name)) for field in dataclasses.fields(value)}
        return {"class": f"{type(value).__module__}:{type(value).__name__}", **choices}
    return list(map(_to_json, value)) if isinstance(value, tuple) else value


def _from_json(value: Any, arch: Arch) -> Any:
    if type(value) is list:
        return tuple(_from_json(item, arch) for item in value)
    if type(value) is not dict:
        return value
    if type(value.get("arch")) is str:
        return arch
    if type(value.get("dtype")) is str:
        return as_dtype(value["dtype"])
    choices = dict(value)
    kind = _class_named(choices.pop("class"))
    for name, choice in choices.items():
        if type(choice) in (dict, list):
            choices[name] = _from_json(choice, arch)
    return kind(**choices)


_class_named = functools.cache(pkgutil.resolve_name)


@dataclass(frozen=True)
class AuxiliaryKernel(Kernel[Any]):
    """A kernel that takes no problem itself: others name it among their launches."""

    @property
    def threads(self) -> int:
        return 128

    @property
    def shared_bytes(self) -> int:
        return 0

    def refusals(self, problem: Any) -> Iterator[str]:
        yield "it only finishes the work of other kernels"

    def cost(self, problem: Any, gpu: Gpu) -> Cost:
        raise NotImplementedError("the kernels that it serves count its cost")

    def launches(self, problem: Any, gpu: Gpu, workspace: Workspace) -> list[Launch]:
        raise NotImplementedError("the kernels that it serves launch it")
