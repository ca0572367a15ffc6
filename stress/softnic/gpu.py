"""The few calls to the CUDA driver that the NIC and the ranks' ports make."""

import ctypes
from typing import Any

import numpy as np

from stress.errors import CannotStart
from stress.softnic.queues import QUEUE, Records

_THREADS = 256


class CudaDriver:
    """The first visible GPU, in the context that torch uses too."""

    def __init__(self) -> None:
        try:
            from cuda.bindings import driver
        except ImportError:
            raise CannotStart("the soft NIC needs the cuda-bindings package") from None
        self._driver = driver
        try:
            self._call("cuInit", 0)
        except RuntimeError as error:
            raise CannotStart(f"the soft NIC needs a CUDA GPU: {error}") from None
        self._device = self._call("cuDeviceGet", 0)
        self._call("cuCtxSetCurrent", self._call("cuDevicePrimaryCtxRetain", self._device))
        self._as_fd = driver.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
        self._shareable = driver.CUmemAllocationProp()
        self._shareable.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self._shareable.requestedHandleTypes = self._as_fd
        self._access = driver.CUmemAccessDesc()
        self._access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        for location in (self._shareable.location, self._access.location):
            location.type, location.id = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, 0
        smallest = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        self._page = int(self._call("cuMemGetAllocationGranularity", self._shareable, smallest))

    @property
    def architecture(self) -> str:
        """As nvcc names it."""
        names = (f"CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_{part}" for part in ("MAJOR", "MINOR"))
        keys = (getattr(self._driver.CUdevice_attribute, name) for name in names)
        major, minor = (self._call("cuDeviceGetAttribute", key, self._device) for key in keys)
        return f"sm_{major}{minor}"

    def whole_pages(self, size_bytes: int) -> int:
        return size_bytes + -size_bytes % self._page

    def reserve(self, size_bytes: int) -> int:
        """Addresses with no memory behind them."""
        return int(self._call("cuMemAddressReserve", size_bytes, 0, 0, 0))

    def create(self, address: int, size_bytes: int) -> int:
        """Put zeroed memory at reserved addresses. Returns a file descriptor to `map` it by."""
        handle = self._call("cuMemCreate", size_bytes, self._shareable, 0)
        self._map(handle, address, size_bytes)
        self.fill(address, 0, size_bytes)
        return int(self._call("cuMemExportToShareableHandle", handle, self._as_fd, 0))

    def map(self, fd: int, address: int, size_bytes: int) -> None:
        self._map(
            self._call("cuMemImportFromShareableHandle", fd, self._as_fd), address, size_bytes
        )

    def allocate(self, size_bytes: int) -> int:
        """Zeroed memory for this process alone."""
        address = int(self._call("cuMemAlloc", size_bytes))
        self.fill(address, 0, size_bytes)
        return address

    def fill(self, address: int, byte: int, size_bytes: int) -> None:
        self._call("cuMemsetD8", address, byte, size_bytes)
        self._call("cuCtxSynchronize")

    def write(self, address: int, source: int, size_bytes: int) -> None:
        self._call("cuMemcpyHtoD", address, source, size_bytes)
        self._call("cuCtxSynchronize")

    def records(self, count: int) -> Records:
        """Zeroed, in host memory that the engine's kernel reads and writes."""
        size_bytes = count * QUEUE.itemsize
        address = int(self._call("cuMemAllocHost", size_bytes))
        ctypes.memset(address, 0, size_bytes)
        return np.frombuffer(memoryview((ctypes.c_char * size_bytes).from_address(address)), QUEUE)

    def load_engine(self, cubin: bytes) -> None:
        module = self._call("cuModuleLoadData", cubin)
        self._kernel = self._call("cuModuleGetFunction", module, b"serve_queues")

    def serve(self, records: Records) -> None:
        """One pass over every queue pair. It waits only for its turn on the GPU."""
        arguments = ((records.ctypes.data,), (ctypes.c_void_p,))
        grid, block = (len(records), 1, 1), (_THREADS, 1, 1)
        self._call("cuLaunchKernel", self._kernel, *grid, *block, 0, 0, arguments, 0)
        self._call("cuCtxSynchronize")

    def _map(self, handle: Any, address: int, size_bytes: int) -> None:
        self._call("cuMemMap", address, size_bytes, 0, handle, 0)
        self._call("cuMemSetAccess", address, size_bytes, [self._access], 1)

    def _call(self, name: str, *arguments: Any) -> Any:
        status, *results = getattr(self._driver, name)(*arguments)
        if status == self._driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            raise CannotStart(
                "the GPU has too little memory for every rank's buffers and the soft NIC: "
                "use fewer ranks, experts or tokens"
            )
        if status != self._driver.CUresult.CUDA_SUCCESS:
            raise RuntimeError(f"{name} failed with {status.name}")
        return results[0] if results else None
