"""Memory that has a file descriptor and no name, so it cannot be left behind."""

import ctypes
import os

_MFD_CLOEXEC = 1


def memfd_create(label: str) -> int:
    """From the C library, since a Python built for an old one, as conda's is, leaves it out."""
    fd: int = ctypes.CDLL(None, use_errno=True).memfd_create(label.encode(), _MFD_CLOEXEC)
    if fd < 0:
        code = ctypes.get_errno()
        raise OSError(code, f"memfd_create: {os.strerror(code)}")
    return fd
