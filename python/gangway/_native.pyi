"""The extension module. Calls that wait release the GIL and answer signals."""

from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any, Literal, Self

from gangway._kernels import Kernel
from gangway._tensor import Tensor

class ElementType:
    @property
    def bits(self) -> int: ...

class Consumer(Enum):
    """Who is given a DLPack capsule. See bridge/internal/front_end.h."""

    VERSIONED = 0
    UNVERSIONED = 1
    IMMUTABLE = 2
    IMMUTABLE_PERMUTED = 3

dtypes: dict[str, ElementType]  # the dense ones, by name
float4_pair: ElementType  # only to relabel an export
exchange_api: object

class Device:
    @property
    def is_gpu(self) -> bool: ...
    @property
    def is_host(self) -> bool: ...
    @property
    def kind(self) -> str: ...
    @property
    def dense_type(self) -> str: ...
    @property
    def ordinal(self) -> int: ...

class Handle:
    def is_ready(self) -> bool: ...
    # These wait for the tensor, and raise its error.
    def is_opaque(self) -> bool: ...
    def is_read_only(self) -> bool: ...
    def type(self) -> str: ...
    def dtype(self) -> str: ...
    def device(self) -> Device: ...
    def shape(self) -> list[int]: ...
    def size_bytes(self) -> int: ...

    # These are for a result of Bridge.convert.
    def strings(self) -> list[bytes]: ...
    def to_bytes(self) -> bytes: ...
    def address(self) -> int: ...
    def strides(self) -> list[int]:
        """In elements."""

    def view(
        self,
        dtype: ElementType,
        shape: Sequence[int],
        strides: Sequence[int],
        address: int | None,
        /,
    ) -> Handle | None:
        """Another tensor in its buffer, unless that would lie outside it.

        With no address, it starts where this one does.
        """

    def borrow(self) -> int:
        """The framework's own C handle, valid while this one lives."""

class TorchDispatch:
    @property
    def key(self) -> str:
        """The name of the dispatch key that `set_dispatch` switches on."""

def set_dispatch(dispatch: TorchDispatch | None, /) -> None:
    """Sends this thread's ATen ops through it, or through none."""

class Bridge:
    def __init__(
        self,
        fallback_ops: list[str] | None,
        allow_copies: bool,
        allow_host_syncs: bool,
        allow_host_placement: bool,
        trace_path: bytes,
        max_pending_ops: int,
        max_pending_bytes: int,
        verify: bool,
        tolerances: dict[str, tuple[float, float]],
        force_fallback: list[str],
        /,
    ) -> None: ...
    @property
    def is_inherited(self) -> bool:
        """Whether it was in use when this process was forked, and so refuses every call."""

    @property
    def allows_copies(self) -> bool: ...
    def load_plugin(self, name: str, context: int, /) -> None:
        """Does nothing the second time."""

    def use_torch(self, objects: object, /) -> None:
        """Takes `_aten.objects()`, which the next one needs."""

    def adopt_torch(self, tensor: object, itself: bool, /) -> Tensor: ...
    def torch_dispatch(self) -> TorchDispatch:
        """It may be used while this lives."""

    def register_torch_device(self, name: str, kind: str, /) -> None: ...
    def devices(self) -> list[Device]: ...
    def add_kernel(self, op: str, kernel: Kernel, device: str, replace: bool, /) -> None:
        """Keeps only a weak reference to the kernel."""

    def tensor_depths_of_results(self, op: str, /) -> list[int]:
        """For each of the op's results: 0 if it has no tensor, 1 for a tensor, 2 for a list."""

    def load_kernels(self, path: bytes, /) -> list[str]: ...
    def start_capture(
        self, folder: bytes, calls_per_signature: int, signatures_per_op: int, /
    ) -> None: ...
    def finish_capture(self) -> None: ...
    def recode(
        self,
        tensor: Handle,
        source_slot: int,
        slot: int,
        bits: int,
        extend_sign: bool,
        shape: Sequence[int],
        /,
    ) -> Handle:
        """Copies elements of `bits` bits into slots of another width, in a uint8 host tensor."""

    def find_device(self, name: str, /) -> Device: ...
    def stream(self, device: Device, /) -> int: ...
    def adopt(self, plugin: str, handle: int, /) -> Handle:
        """Takes a framework's C handle, unless it raises."""

    def execute(
        self,
        op: str,
        args: Sequence[Any],
        attrs: dict[str, Any],
        results: list[int | None] | None,
        lower: Callable[[str, Any], Any],
        here: bool = False,
        /,
    ) -> Any:
        """Gives what `Runtime.execute` does. `results` is as in `protocol.Call`.

        It reads Tensors, PyTorch's tensors, Python's own scalars, and lists of them. It asks
        `_arguments.lower` about anything else.
        """

    def hand_out(
        self,
        tensor: Handle | Tensor,
        plugin: str,
        device: Device | None,
        copy: bool | None,
        wrap: Callable[[int], Any],
        /,
    ) -> Any:
        """Converts it for a framework's user, and gives what `wrap` makes of the C handle."""

    def convert(
        self, tensor: Handle, to: str, device: Device | None, copy: bool | None, /
    ) -> Handle: ...
    def explain(self, tensor: Handle, to: str, device: Device | None, /) -> tuple[str, list[str]]:
        """The plan as text, and the reason for each copy."""

    def from_capsule(self, capsule: object, relabel: ElementType | None, /) -> Handle: ...
    def from_immutable_capsule(self, capsule: object, /) -> Handle:
        """Takes an unversioned capsule of a value that never changes."""

    def to_capsule(
        self,
        tensor: Handle,
        device: Device,
        copy: bool | None,
        stream: int | None,
        consumer: Consumer,
        relabel: ElementType | None,
        /,
    ) -> object: ...
    def to_numpy_capsule(self, tensor: Handle, relabel: ElementType | None, /) -> object: ...
    def record_copy(
        self, what: str, reason: Literal["cast", "packed", "format"], size: int, /
    ) -> None:
        """Counts a copy, or raises BufferError that it cannot `what`."""

    def synchronize(self) -> None: ...
    def report(self, reset: bool, /) -> tuple[str, str]:
        """The table and the JSON."""

class TensorBase:
    def __new__(cls, bridge: Bridge, handle: Handle, /) -> Self: ...
    @property
    def _bridge(self) -> Bridge: ...
    @property
    def _handle(self) -> Handle: ...
    @property
    def _may_be_narrow(self) -> bool:
        """Whether it is opaque, or of a subclass. Waits for it."""

def set_tensor_class(tensor: type[TensorBase], /) -> None: ...
def narrow_name(capsule: object, /) -> str | None:
    """The name of a capsule's dtype, if a byte holds one narrower element or a pair of float4s."""

def why_export_copies(tensor: Handle, consumer: Consumer, /) -> str | None:
    """For a tensor whose dense form takes no copy."""

def is_read_only(capsule: object, /) -> bool: ...
def is_copied(capsule: object, /) -> bool: ...
def mark_copied(capsule: object, /) -> None:
    """Says that nobody else has the capsule's memory."""

def from_strings(shape: Sequence[int], strings: list[bytes], /) -> Handle: ...
def shutdown() -> None: ...
