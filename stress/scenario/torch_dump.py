"""Reads a tensor from a file that `torch.save` wrote, without torch and without running its code.

The file is a zip that holds a pickle and each tensor's bytes. A pickle names functions for its
reader to call. This reader imports none: each name gets a record that only keeps the arguments.
"""

import io
import math
import os
import pickle
import pickletools
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stress.errors import BadInput

MAX_TENSOR_BYTES = 2**30
# A dict of a few tensors takes about a hundred.
_MAX_OPCODES = 2000
_MAX_PICKLE_BYTES = 2**20
_TYPES = {"Int": "<i4", "Long": "<i8", "Short": "<i2", "Float": "<f4", "Double": "<f8"}
_STORES, _FETCHES = ("BINPUT", "LONG_BINPUT", "PUT"), ("BINGET", "LONG_BINGET", "GET")
_NAMES = ("BINUNICODE", "SHORT_BINUNICODE", "GLOBAL", "STACK_GLOBAL")


def is_torch_dump(path: Path) -> bool:
    is_a_file = os.path.isfile(path)  # noqa: PTH113
    return is_a_file and (path.suffix.lower() in (".pt", ".pth") or zipfile.is_zipfile(path))


def read_tensor(path: Path, key: str) -> NDArray[Any]:
    """The tensor under `key` in the file's dict. Raises `BadInput`."""
    try:
        with zipfile.ZipFile(path) as archive:
            pickles = [name for name in archive.namelist() if name.endswith("/data.pkl")]
            if not pickles:
                raise ValueError("it is another kind of zip file; save a spreadsheet as CSV")
            saved = _unpickle(_member(archive, pickles[0], _MAX_PICKLE_BYTES))
            if not isinstance(saved, dict) or not isinstance(saved.get(key), _Tensor):
                raise ValueError(f"it has no tensor called {key}")
            return _array(archive, pickles[0].removesuffix("data.pkl"), saved[key])
    except OSError as error:
        raise BadInput(f"{path}: {error.strerror or error}") from None
    # These are what a damaged zip or pickle raises, and what arguments of the wrong type do.
    except (
        *(zipfile.BadZipFile, zlib.error, pickle.UnpicklingError, EOFError, RuntimeError),
        *(ValueError, TypeError, LookupError, AttributeError, OverflowError),
    ) as error:
        raise BadInput(
            f"{path}: expected a dump of SGLang's expert recorder in mode stat: {error!s:.200}"
        ) from None


class _Tensor:
    __slots__ = ("layout",)

    def __init__(self, storage: Any, offset: Any, shape: Any, strides: Any, *_: Any) -> None:
        self.layout = storage, offset, shape, strides


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda *arguments: _Tensor(*arguments)
        if module == "torch" and name.endswith("Storage"):
            return name.removesuffix("Storage")
        return lambda *_: None

    def persistent_load(self, storage: Any) -> Any:
        return storage


def _unpickle(data: bytes) -> Any:
    """Only names may be used twice: tuples that each hold the last twice take ages to hash."""
    is_a_name: dict[Any, bool] = {}
    before = ""
    for count, (opcode, argument, _) in enumerate(pickletools.genops(data)):
        if count > _MAX_OPCODES or (opcode.name in _STORES and (argument or 0) > _MAX_OPCODES):
            raise ValueError("it holds much more than a few tensors")
        if opcode.name in (*_STORES, "MEMOIZE"):
            is_a_name[len(is_a_name) if argument is None else argument] = before in _NAMES
        elif opcode.name in ("DUP", "BUILD") or opcode.name.startswith("EXT"):
            raise ValueError("it holds objects other than tensors and numbers")
        elif opcode.name in _FETCHES and not is_a_name.get(argument):
            raise ValueError("it holds the same object twice")
        before = opcode.name
    return _Unpickler(io.BytesIO(data)).load()


def _member(archive: zipfile.ZipFile, name: str, limit: int) -> bytes:
    with archive.open(name) as member:
        if archive.getinfo(name).file_size > limit:
            raise ValueError(f"{name} is larger than the limit of {limit} bytes")
        return member.read(limit)


def _array(archive: zipfile.ZipFile, folder: str, tensor: _Tensor) -> NDArray[Any]:
    """The device that the file names does not matter: its bytes are in the zip."""
    (_, kind, name, *_), offset, shape, strides = tensor.layout
    if kind not in _TYPES or not all(type(n) is int for n in (offset, *shape, *strides)):
        raise ValueError("its tensor is not of whole numbers, floats or doubles")
    data = _member(archive, f"{folder}data/{name}", MAX_TENSOR_BYTES)
    dtype = np.dtype(_TYPES[kind])
    size = dtype.itemsize
    if not 0 < math.prod(shape) * size <= len(data):
        raise ValueError("its tensor is empty, or larger than its data")
    # NumPy refuses strides that lead outside the data.
    return np.ndarray(shape, dtype, data, offset * size, [stride * size for stride in strides])
