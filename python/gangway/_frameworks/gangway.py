"""Gangway's own tensors."""

from typing import Any

from gangway._frameworks.protocol import Framework
from gangway._narrow import Leg
from gangway._native import Bridge, Device
from gangway._tensor import Tensor, make_tensor
from gangway._values import dense_type


class Gangway(Framework):
    moves_at_source = True

    def adopt(
        self, bridge: Bridge, x: Any, device: Device | None, copy: bool | None, /
    ) -> tuple[Tensor, bool]:
        return x if x._bridge is bridge else make_tensor(bridge, x._handle, x._label), False

    def export(
        self, bridge: Bridge, tensor: Tensor, device: Device | None, copy: bool | None, /
    ) -> Tensor:
        handle, label = tensor._carried() if device or copy else (tensor._handle, tensor._label)
        here = handle.device()
        device = device or here
        if copy or str(device) != str(here):
            handle = bridge.convert(handle, dense_type(handle, device), device, copy)
        return make_tensor(bridge, handle, label)

    def explain_export(self, bridge: Bridge, tensor: Tensor, device: Device | None, /) -> list[Leg]:
        here = tensor._handle.device()
        if device is None or str(device) == str(here):
            return []
        handle, _ = tensor._carried()
        return [bridge.explain(handle, dense_type(handle, device), device)]


FRAMEWORK = Gangway()
