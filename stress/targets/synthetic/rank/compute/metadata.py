"""The small integer tensors that tell a kernel how long each request is and where its pages are."""

from collections.abc import Sequence
from typing import Any

import torch

from stress.errors import CannotStart


class Metadata:
    """In ordinary memory, where a read past the end nearly always finds some other tensor."""

    guarded = False

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def ints(self, name: str, values: Sequence[int]) -> torch.Tensor:
        return self.place(name, torch.tensor(values, dtype=torch.int32))

    def place(self, name: str, values: torch.Tensor) -> torch.Tensor:
        """Int32 on the device. It is valid until the next call with the same name."""
        return values.to(self.device)


class GuardedMetadata(Metadata):
    """Each tensor ends where mapped memory ends, so a read past it always faults."""

    guarded = True

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        try:
            from cuda.bindings import driver
        except ImportError as error:
            raise CannotStart("guard_pages needs the cuda-bindings package") from error
        self._driver = driver
        self._regions: dict[str, torch.Tensor] = {}
        # The driver's calls need the context that torch makes at its first allocation.
        torch.zeros(1, device=device)

    def place(self, name: str, values: torch.Tensor) -> torch.Tensor:
        if name not in self._regions or len(self._regions[name]) < values.numel():
            # One that is outgrown stays mapped, since a kernel may still be reading it.
            self._regions[name] = self._map(2 * 4 * values.numel())
        region = self._regions[name]
        return region[len(region) - values.numel() :].view(values.shape).copy_(values)

    def _map(self, size_bytes: int) -> torch.Tensor:
        """Reserves one page more than it maps, so that nothing else can come to lie there."""
        driver = self._driver
        memory = driver.CUmemAllocationProp()
        memory.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        access = driver.CUmemAccessDesc()
        access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        for owner in (memory, access):
            owner.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
            owner.location.id = self.device.index
        smallest = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        page = int(self._call("cuMemGetAllocationGranularity", memory, smallest))
        size_bytes = (size_bytes // page + 1) * page
        address = self._call("cuMemAddressReserve", size_bytes + page, 0, 0, 0)
        handle = self._call("cuMemCreate", size_bytes, memory, 0)
        self._call("cuMemMap", address, size_bytes, 0, handle, 0)
        self._call("cuMemSetAccess", address, size_bytes, [access], 1)
        return torch.as_tensor(_Mapped(int(address), size_bytes // 4), device=self.device)

    def _call(self, name: str, *arguments: Any) -> Any:
        status, *results = getattr(self._driver, name)(*arguments)
        if status != self._driver.CUresult.CUDA_SUCCESS:
            raise RuntimeError(f"{name} failed with {status.name}")
        return results[0] if results else None


class _Mapped:
    def __init__(self, address: int, count: int) -> None:
        self.__cuda_array_interface__ = {
            "shape": (count,),
            "typestr": "<i4",
            "data": (address, False),
            "version": 2,
        }
