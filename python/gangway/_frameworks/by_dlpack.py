"""Frameworks whose tensors cross by DLPack alone, with no plugin."""

import sys
from abc import abstractmethod
from typing import Any

from gangway import _native
from gangway._frameworks import dlpack
from gangway._frameworks.protocol import Framework
from gangway._narrow import Leg, leg
from gangway._native import Bridge, Consumer, Device, Handle
from gangway._tensor import DL_CPU, DL_CUDA, Tensor, consumer_device, dlpack_stream
from gangway._values import dense_type
from gangway._versions import minor_of

# What every version of TensorFlow's and PyTorch's DLPack takes.
COMMON_DTYPES = (
    *("bool", "bfloat16", "float16", "float32", "float64", "complex64", "complex128"),
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
)


class ByDLPack(Framework):
    consumer: Consumer

    def __init__(self, name: str, why_no_ops: str) -> None:
        self.name = name
        self.why_no_ops = why_no_ops

    def check_dtype(self, dtype: str) -> None:
        """Raises BufferError if the framework cannot take it."""
        if dtype not in COMMON_DTYPES:
            raise BufferError(f"{self.name} takes no {dtype} by DLPack. {self.why_no_ops}")

    @abstractmethod
    def consume(self, producer: "Producer", /) -> Any: ...

    def export(
        self, bridge: Bridge, tensor: Tensor, device: Device | None, copy: bool | None, /
    ) -> Any:
        self.check_dtype(tensor.dtype)
        handle = tensor._handle
        return self.consume(
            Producer(bridge, handle, device or handle.device(), copy, self.consumer)
        )

    def explain_export(self, bridge: Bridge, tensor: Tensor, device: Device | None, /) -> list[Leg]:
        self.check_dtype(tensor.dtype)
        handle = tensor._handle
        device = device or handle.device()
        to_dense = bridge.explain(handle, dense_type(handle, device), device)
        reason = None if to_dense[1] else _native.why_export_copies(handle, self.consumer)
        return [to_dense, leg(f"gangway -> {self.name} on {device} by DLPack", reason)]


class Producer:
    """Gives a tensor to one consumer, on Gangway's terms whatever that asks for."""

    def __init__(
        self, bridge: Bridge, handle: Handle, device: Device, copy: bool | None, consumer: Consumer
    ) -> None:
        self.bridge = bridge
        self.handle = handle
        self.device = consumer_device(bridge, device)
        self.copy = copy
        self.consumer = consumer

    def __dlpack_device__(self) -> tuple[int, int]:
        return DL_CUDA if self.device.is_gpu else DL_CPU, self.device.ordinal

    def __dlpack__(self, stream: int | None = None, **_: object) -> Any:
        stream = dlpack_stream(stream, self.device)
        return self.bridge.to_capsule(
            self.handle, self.device, self.copy, stream, self.consumer, None
        )


class TensorFlow(ByDLPack):
    consumer = Consumer.IMMUTABLE

    def adopt(
        self, bridge: Bridge, x: Any, device: Device | None, copy: bool | None, /
    ) -> tuple[Tensor, bool]:
        tf = sys.modules["tensorflow"]
        x = tf.convert_to_tensor(x)
        self.check_dtype(x.dtype.name)
        capsule = tf.experimental.dlpack.to_dlpack(x)
        return Tensor(bridge, bridge.from_immutable_capsule(capsule)), False

    def consume(self, producer: Producer, /) -> Any:
        capsule = producer.__dlpack__()
        if producer.device.is_gpu:  # TensorFlow shows no stream.
            producer.bridge.synchronize()
        return sys.modules["tensorflow"].experimental.dlpack.from_dlpack(capsule)


class Torch(ByDLPack):
    def __init__(self, name: str, why_no_ops: str) -> None:
        super().__init__(name, why_no_ops)
        is_versioned = minor_of(sys.modules["torch"].__version__) >= (2, 9)
        self.consumer = Consumer.VERSIONED if is_versioned else Consumer.UNVERSIONED

    def adopt(
        self, bridge: Bridge, x: Any, device: Device | None, copy: bool | None, /
    ) -> tuple[Tensor, bool]:
        x = self._detached(x)
        if lazy := x.is_conj() or x.is_neg():
            if copy is False:
                raise BufferError("its memory does not hold its values (lazy). Allow a copy.")
            bridge.record_copy("resolve a lazy tensor", "cast", x.nbytes)
            x = x.resolve_conj().resolve_neg()
        tensor, _ = dlpack.FRAMEWORK.adopt(bridge, x, None, None)
        if x.is_cpu:
            # A capsule does not keep the bytes through a resize. This has PyTorch refuse one.
            x.new_empty(0).to(sys.modules["torch"].uint8).set_(x.untyped_storage()).numpy()
        return tensor, lazy

    def explain_adopt(self, bridge: Bridge, x: Any, /) -> tuple[Tensor, list[Leg]]:
        x = self._detached(x)
        lazy = x.is_conj() or x.is_neg()
        like = x.new_empty(x.shape) if lazy else x
        legs = [leg("torch -> torch", "lazy")] * lazy
        return dlpack.FRAMEWORK.adopt(bridge, like, None, None)[0], legs

    def _detached(self, x: Any) -> Any:
        torch = sys.modules["torch"]
        is_dual = torch.autograd.forward_ad.unpack_dual(x).tangent is not None
        if is_dual or (x.requires_grad and torch.is_grad_enabled()):
            raise BufferError(
                "this tensor requires grad or has a tangent, and autograd does not cross the "
                "bridge. Pass x.detach()."
            )
        self.check_dtype(str(x.dtype).removeprefix("torch."))
        return x.detach()

    def consume(self, producer: Producer, /) -> Any:
        if producer.copy is False and producer.handle.is_read_only():
            raise BufferError(
                f"PyTorch would write this read-only tensor. Allow a copy. {self.why_no_ops}"
            )
        return sys.modules["torch"].from_dlpack(producer)


STAND_INS = {"tensorflow": TensorFlow, "torch": Torch}
