"""The module that PyTorch wants for a device, as it has `torch.cuda` for GPUs."""

import contextlib
from collections.abc import Iterator
from types import ModuleType
from typing import Any, TypeAlias

import torch

_Device: TypeAlias = int | str | torch.device | None


class DeviceModule(ModuleType):
    """The device draws on the host's generator, so its seeds and states are the host's."""

    Event = torch.Event
    Stream = torch.Stream

    def __init__(self, name: str) -> None:
        super().__init__(f"torch.{name}", "A device that Gangway has registered.")
        self._name = name

    def _index(self, device: _Device) -> int:
        index = device if isinstance(device, int | None) else torch.device(device).index
        return self.current_device() if index is None or index < 0 else index

    def _lazy_init(self) -> None:
        """Without it PyTorch takes the device for unused, and `synchronize` does nothing."""

    def is_available(self) -> bool:
        return True

    def is_initialized(self) -> bool:
        return True

    def _is_in_bad_fork(self) -> bool:
        return False

    def device_count(self) -> int:
        return int(torch._C._accelerator_hooks_device_count())

    def current_device(self) -> int:
        return int(torch.accelerator.current_device_index())

    def set_device(self, device: _Device) -> None:
        torch.accelerator.set_device_index(self._index(device))

    @contextlib.contextmanager
    def device(self, device: _Device) -> Iterator[None]:
        outer = self.current_device()
        self.set_device(device)
        try:
            yield
        finally:
            self.set_device(outer)

    def synchronize(self, device: _Device = None) -> None:
        torch.accelerator.synchronize(self._index(device))

    def current_stream(self, device: _Device = None) -> torch.Stream:
        return torch.accelerator.current_stream(self._index(device))

    def stream(self, stream: torch.Stream | None) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()  # It has only one.

    def empty_cache(self) -> None:
        """Gangway keeps none of the device's memory."""
        self.synchronize()

    def get_amp_supported_dtype(self) -> list[torch.dtype]:
        return [torch.float16, torch.bfloat16]

    def manual_seed(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)

    manual_seed_all = manual_seed

    def initial_seed(self) -> int:
        return int(torch.default_generator.initial_seed())

    def get_rng_state(self, device: _Device = None) -> torch.Tensor:
        return torch.default_generator.get_state()

    def set_rng_state(self, state: torch.Tensor, device: _Device = None) -> None:
        torch.default_generator.set_state(state)
