"""Messages of the GPU driver, CUDA, cuBLAS and TMA, as each library words them."""

from stress.kinds import FailureKind as Kind
from stress.kinds import Phase
from stress.triage.decode.signatures.model import LogSignature as Signature
from stress.triage.decode.signatures.model import MessageRole as Role

_XID = ("NVRM: Xid", "Xid (PCI", "SXid")
_CAPTURE_FAILED = ("Capture cuda graph failed", "Capture piecewise cuda graph failed")
_TMA = ("Failed to initialize the TMA descriptor",)


def _xid(*numbers: int) -> str:
    return rf"xid \( [^)]{{0,40}} \) :? (?:{'|'.join(map(str, numbers))}) (?!\d)"


def _after(*codes: int) -> str:
    return rf"(?:descriptor|status:) (?:{'|'.join(map(str, codes))}) (?!\d)"


def _by_code(name: str, kind: Kind, role: Role, *codes: int) -> Signature:
    """Some libraries print CUDA's error code without its text."""
    cues = ("CUDA error", "CUDA runtime error", "CUDA driver error", "Cuda failure")
    place = r"[^']{0,200} (?:' | \):)"
    code = rf"(?:{'|'.join(map(str, codes))}) (?![\d.])"
    return Signature(
        name, kind, role, cues, rf"(?:error|failure) (?:{place} | :? (?:code)?) {code}"
    )


# fmt: off
DRIVER = (
    Signature("xid_cites_earlier", Kind.HARDWARE, Role.HARDWARE, _XID,
              needs=r"caused by previous xid (?! (?:13|31|43) (?!\d))"),
    # The driver files an application's faults as Xids too. They are no reason to drain a node.
    Signature("xid_page_fault", Kind.ILLEGAL_ADDRESS, Role.FAULT, _XID,
              needs=rf"{_xid(31)} | {_xid(13)} .{{0,200}} (?:out of range|misaligned) address"),
    Signature("xid_kernel_fault", Kind.LAUNCH_FAILURE, Role.RELAY, _XID, needs=_xid(13, 43)),
    Signature("xid_cleanup", Kind.PROCESS_DIED, Role.AFTERMATH, _XID, needs=_xid(45)),
    Signature("xid_corrected", Kind.HARDWARE, Role.HINT, _XID,
              needs=rf"{_xid(63, 92)} | sxid .{{0,60}} non-fatal"),
    Signature("xid", Kind.HARDWARE, Role.HARDWARE, _XID, needs=r"xid \( [^)]{0,40} \) :? \d"),
    Signature("xid_event", Kind.HARDWARE, Role.HARDWARE, ("XidCriticalError",),
              needs=r"xid = (?! (?:13|31|43|45|63|92) (?!\d)) \d", unless=r"skipping"),
    Signature("ecc", Kind.HARDWARE, Role.HARDWARE,
              ("uncorrectable ECC error", "ECC_UNCORRECTABLE", "cudaErrorECCUncorrectable",
               "uncorrectable double bit error"),
              unless=r"errors? [:=] 0 | \#help | number of uncorrectable"),
    Signature("nvlink", Kind.HARDWARE, Role.HARDWARE,
              ("uncorrectable NVLink error", "NVLINK_UNCORRECTABLE", "cudaErrorNvlinkUncorrectable",
               "NVLink: fatal error")),
    Signature("gpu_lost", Kind.HARDWARE, Role.HARDWARE,
              ("fallen off the bus", "GPU is lost", "GPU_IS_LOST", "GpuIsLost",
               "Unable to determine the device handle for GPU", "GPU requires reset",
               "RmInitAdapter failed")),
    Signature("peer_memory", Kind.HARDWARE, Role.RELAY,
              ("Invalid access of peer GPU memory over nvlink", "cudaErrorContained",
               "CUDA_ERROR_CONTAINED")),
)

CUDA = (
    Signature("illegal_address", Kind.ILLEGAL_ADDRESS, Role.FAULT,
              ("illegal memory access", "CUDA_ERROR_ILLEGAL_ADDRESS", "cudaErrorIllegalAddress",
               "hipErrorIllegalAddress",
               "misaligned address", "CUDA_ERROR_MISALIGNED_ADDRESS", "cudaErrorMisalignedAddress",
               "Warp Illegal Address", "Warp Out-of-range Address", "Warp MMU Fault",
               "Invalid __global__ read", "Invalid __global__ write", "Invalid __shared__",
               "operation not supported on global/shared address space",
               "Memory access fault by GPU", "HSA_STATUS_ERROR_MEMORY_APERTURE",
               "HSA_STATUS_ERROR_MEMORY_FAULT", "address of the MTE instruction is out of range",
               "The MPU address access is invalid")),
    Signature("kernel_assertion", Kind.DEVICE_ASSERT, Role.FAULT, ("], thread: [",),
              needs=r"assertion"),
    Signature("device_assert", Kind.DEVICE_ASSERT, Role.FAULT,
              ("device-side assert triggered", "CUDA_ERROR_ASSERT", "cudaErrorAssert",
               "Device-side assertion `")),
    Signature("device_assert", Kind.DEVICE_ASSERT, Role.FAULT, ("device-side assert",),
              unless=r"device-side assertion"),
    Signature("gpu_memory", Kind.OUT_OF_MEMORY, Role.FAULT,
              ("CUDA out of memory", "HIP out of memory", "CUDA error: out of memory",
               "HIP error: out of memory", "runtime error: out of memory",
               "[CUDA]: out of memory", "'out of memory'", "failed with out of memory",
               "CUDA_ERROR_OUT_OF_MEMORY", "cudaErrorMemoryAllocation", "torch.OutOfMemoryError",
               "cuda.OutOfMemoryError", "CUBLAS_STATUS_ALLOC_FAILED", "Failed to CUDA calloc",
               "Failed to CUDA malloc", "Failed to CUDA host alloc", "error: out of memory at"),
              unless=r"skipping tactic | ignoring this choice | falling back"),
    Signature("launch_failure", Kind.LAUNCH_FAILURE, Role.RELAY,
              ("unspecified launch failure", "CUDA_ERROR_LAUNCH_FAILED", "cudaErrorLaunchFailure")),
    Signature("illegal_instruction", Kind.LAUNCH_FAILURE, Role.RELAY,
              ("an illegal instruction was encountered", "CUDA_ERROR_ILLEGAL_INSTRUCTION",
               "cudaErrorIllegalInstruction", "Warp Illegal Instruction",
               "CUDA error: invalid program counter", "CUDA error: hardware stack error",
               "HSA_STATUS_ERROR_EXCEPTION", "HSA_STATUS_ERROR_ILLEGAL_INSTRUCTION")),
    Signature("launch_refused", Kind.LAUNCH_FAILURE, Role.FAULT,
              ("too many blocks in cooperative launch", "COOPERATIVE_LAUNCH_TOO_LARGE",
               "cudaErrorCooperativeLaunchTooLarge", "too many resources requested for launch",
               "LAUNCH_OUT_OF_RESOURCES", "invalid configuration argument",
               "cudaErrorInvalidConfiguration", "no kernel image is available",
               "cudaErrorNoKernelImageForDevice", "CUDA_ERROR_NO_BINARY_FOR_GPU",
               "invalid device function", "invalid device symbol", "named symbol not found",
               "cudaErrorSymbolNotFound", "a PTX JIT compilation failed",
               "the launch timed out and was terminated",
               "PTX was compiled with an unsupported toolchain", "device kernel image is invalid",
               "OutOfResources: out of resource", "Failed to launch the CUTLASS kernel",
               "hipErrorNoBinaryForGpu", "hipErrorInvalidDeviceFunction")),
    # Encoding a descriptor runs no kernel, so these codes are an earlier kernel's.
    Signature("tma_after_fault", Kind.ILLEGAL_ADDRESS, Role.RELAY, _TMA, needs=_after(700, 716)),
    Signature("tma_after_trap", Kind.LAUNCH_FAILURE, Role.RELAY, _TMA, needs=_after(715, 719)),
    Signature("tma_descriptor", Kind.TMA_DESCRIPTOR, Role.FAULT,
              ("Failed to initialize the TMA descriptor", "Failed to create TMA descriptor",
               "Error in function 'buildNdTmaDescriptor'", "Failed to create tensor map",
               "Failed to encode TMA")),
    Signature("tma_encode", Kind.TMA_DESCRIPTOR, Role.FAULT, ("cuTensorMapEncode",),
              needs=r"invalid_value | invalid argument | fail | error [:=]? \d",
              unless=r"undefined symbol"),
    Signature("capture_forbidden", Kind.GRAPH_CAPTURE, Role.FAULT,
              ("not permitted when stream is capturing", "cudaErrorStreamCaptureUnsupported",
               "STREAM_CAPTURE_UNSUPPORTED", "capturing stream has unjoined work",
               "legacy stream depend on a capturing", "dependency created on uncaptured work",
               "event last recorded in a capturing stream", "capture was not ended in the same",
               "merge of separate capture sequences", "terminate a thread-local capture sequence",
               "hipErrorCapturedEvent", "hipErrorStreamCaptureUnsupported",
               "CUDA graphs must be captured on a non-default stream",
               "CUDA graph capturing detected at an inappropriate time")),
    Signature("capture_refused", Kind.GRAPH_CAPTURE, Role.FAULT,
              ("during CUDA graph capture", "captures_underway"),
              needs=r"runtimeerror: (?:cannot|attempt) | internal assert failed"),
    Signature("capture_invalidated", Kind.GRAPH_CAPTURE, Role.RELAY,
              ("due to a previous error during capture", "cudaErrorStreamCaptureInvalidated",
               "STREAM_CAPTURE_INVALIDATED", "Capture must end on the same stream")),
    Signature("cublas_refused", Kind.CUBLAS_FAILURE, Role.FAULT,
              ("CUBLAS_STATUS_NOT_SUPPORTED", "CUBLAS_STATUS_INVALID_VALUE",
               "CUBLAS_STATUS_ARCH_MISMATCH"),
              unless=r"will attempt to recover"),
    Signature("cublas", Kind.CUBLAS_FAILURE, Role.RELAY,
              ("CUBLAS_STATUS_EXECUTION_FAILED", "CUBLAS_STATUS_INTERNAL_ERROR",
               "CUBLAS_STATUS_NOT_INITIALIZED", "CUBLAS_STATUS_MAPPING_ERROR",
               "cuBLAS error", "cuBLASLt error", "cublaslt failed:"),
              unless=r"will attempt to recover"),
    # NVSHMEM passes on CUDA's code from whichever of its calls came next.
    Signature("nvshmem_after_fault", Kind.ILLEGAL_ADDRESS, Role.RELAY, ("non-zero status:",),
              needs=_after(700, 716)),
    Signature("nvshmem_after_trap", Kind.LAUNCH_FAILURE, Role.RELAY, ("non-zero status:",),
              needs=_after(715, 719)),
)

# These carry another error on the same line more often than not, so they are tried late.
LAST_RESORT = (
    _by_code("illegal_address_code", Kind.ILLEGAL_ADDRESS, Role.FAULT, 700, 716, 717),
    _by_code("hardware_code", Kind.HARDWARE, Role.HARDWARE, 214, 220),
    _by_code("device_assert_code", Kind.DEVICE_ASSERT, Role.FAULT, 710),
    _by_code("launch_failure_code", Kind.LAUNCH_FAILURE, Role.RELAY, 714, 715, 718, 719),
    _by_code("launch_refused", Kind.LAUNCH_FAILURE, Role.FAULT, 98, 209, 701, 720),
    _by_code("capture_code", Kind.GRAPH_CAPTURE, Role.FAULT, 900, 901),
    Signature("launch_refused", Kind.LAUNCH_FAILURE, Role.RELAY, ("launch failed",),
              needs=r"kernel .{0,40} launch failed", unless=r"skipping | falling back"),
    # DeepGEMM's one driver call in this file encodes a descriptor.
    Signature("tma_deep_gemm", Kind.TMA_DESCRIPTOR, Role.FAULT, ("CUDA driver error",),
              needs=r"runtime_utils\.hpp .{0,20} (?:cuda_error_invalid_value | '1')"),
    Signature("other_memory", Kind.OUT_OF_MEMORY, Role.FAULT, ("out of memory",),
              needs=r"(?:failed|failure|error|exception) [^.]{0,60} out of memory",
              unless=r"skipping tactic | ignoring this choice | falling back | memory happened"),
    Signature("gpu_memory", Kind.OUT_OF_MEMORY, Role.FAULT, ("CUresult error",),
              needs=r"error (?:result=|:) 2 (?!\d)"),
    Signature("allocation", Kind.OUT_OF_MEMORY, Role.FAULT,
              ("Error: Failed to allocate", "Error: Unable to allocate", "Error: Cannot allocate",
               "Buffer overflow when allocating memory", "CUDNN_STATUS_ALLOC_FAILED",
               "HSA_STATUS_ERROR_OUT_OF_RESOURCES", "hipErrorOutOfMemory",
               "Error: unable to mmap"),
              needs=r"memory | bytes (?!from) | [kmg]i?b | status_",
              unless=r"nccl warn net/"),
    # SGLang words any exception during capture so. Those of capture itself have rows above.
    Signature("capture_failed", Kind.UNKNOWN, Role.STRAY, _CAPTURE_FAILED,
              needs=r"graph failed: \W{0,3} \w", unless=r"failed: (?:possible solutions | nccl)",
              phase=Phase.GRAPH_CAPTURE),
    Signature("capture_failed", Kind.GRAPH_CAPTURE, Role.AFTERMATH, _CAPTURE_FAILED),
)

UNEXPLAINED = (
    Signature("cuda_error", Kind.UNKNOWN, Role.RELAY,
              ("Error: CUDA error", "what(): CUDA error", "exception: CUDA error",
               "Failed: CUDA error", "CUDA runtime exception (", "CUDA driver exception (",
               "CUDA driver error", "CUDA runtime error", "Triton Error [CUDA]",
               "Error: HIP error", "Triton Error [HIP]",
               "NCCL WARN Cuda failure", "] cuda failed with", "Test CUDA failure",
               "error encountered at: file="),
              # FlashInfer's reason for sharing memory by file descriptors, with which it goes on.
              unless=r"creating or exporting the allocation failed .{0,40} not_permitted"),
    # As the check macros of kernel libraries print it, with no exception around it.
    Signature("cuda_error", Kind.UNKNOWN, Role.RELAY, ("CUDA error", "Cuda failure"),
              needs=r"^ cuda (?:error | failure) (?: [:(] | at )", unless=r"no error"),
    Signature("nccl_cuda_error", Kind.UNKNOWN, Role.AFTERMATH,
              ("ncclUnhandledCudaError", "unhandled cuda error")),
)
# fmt: on
