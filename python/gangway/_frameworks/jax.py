"""JAX's arrays. They never change, so they cross as TensorFlow's tensors do."""

from typing import Any

import jax

from gangway import _numpy
from gangway._frameworks.by_dlpack import COMMON_DTYPES, ByDLPack, Producer
from gangway._frameworks.dlpack import stream_for
from gangway._native import Bridge, Consumer, Device
from gangway._tensor import Tensor


class Jax(ByDLPack):
    consumer = Consumer.IMMUTABLE_PERMUTED

    def adopt(
        self, bridge: Bridge, x: Any, device: Device | None, copy: bool | None, /
    ) -> tuple[Tensor, bool]:
        if isinstance(x, jax.core.Tracer):
            raise TypeError(
                "a traced array has no value to share, and gradients do not cross the bridge. Call "
                "Gangway outside jax.jit and jax.grad, or through jax.pure_callback."
            )
        if x.is_deleted():
            raise BufferError("this array has been deleted, or donated to a computation")
        self._check_dtype(str(x.dtype))
        capsule = x.__dlpack__(**stream_for(bridge, *x.__dlpack_device__()))
        return Tensor(bridge, bridge.from_immutable_capsule(capsule)), False

    def check_dtype(self, dtype: str) -> None:
        self._check_dtype(dtype)
        if (narrowed := self.held_as(dtype)) != dtype:
            raise BufferError(
                f"JAX would narrow this {dtype} tensor to {narrowed}. Cast it first, or call "
                'jax.config.update("jax_enable_x64", True).'
            )

    def held_as(self, dtype: str) -> str:
        is_wide = dtype in ("int64", "uint64", "float64", "complex128")
        return str(jax.dtypes.canonicalize_dtype(dtype)) if is_wide else dtype

    def consume(self, producer: Producer, /) -> Any:
        return jax.dlpack.from_dlpack(producer)

    def as_array(self, tensor: Tensor) -> Any:
        """For jnp.asarray, which narrows 64 bits as it does NumPy's."""
        if (narrowed := self.held_as(tensor.dtype)) != tensor.dtype:
            return jax.numpy.asarray(tensor.__array__(narrowed))
        return self.export(tensor._bridge, tensor, None, None)

    def _check_dtype(self, dtype: str) -> None:
        if dtype not in COMMON_DTYPES and not (
            dtype.startswith("float8_") and _numpy.has_ml_dtype(dtype)
        ):
            raise BufferError(
                f"JAX exchanges no {dtype}. Convert the tensor to another dtype first."
            )


FRAMEWORK = Jax("jax", "JAX has no ops that Gangway can run.")
