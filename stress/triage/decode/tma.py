"""Checks a refused TMA descriptor against the limits of `cuTensorMapEncodeTiled`."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

MAX_STRIDE_BYTES = 2**40
MAX_EXTENT = 2**32
MAX_BOX = 256
# By `CUtensorMapDataType`.
_ELEMENT_BYTES = (1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4, 4)


@dataclass(frozen=True)
class Descriptor:
    element_bytes: int | None
    address: int | None
    shape: list[int]
    strides: list[int]  # in bytes, from the second dimension on
    box: list[int]

    @property
    def bad_strides(self) -> list[int]:
        return [stride for stride in self.strides if stride >= MAX_STRIDE_BYTES or stride % 16]


def parse(dump: tuple[str, ...]) -> Descriptor | None:
    """FlashInfer's dump or CUTLASS's. Both print five entries, whatever the rank."""
    text = "\n".join(dump)
    dimensions, kind = _numbers(r"\bdim:?", text)[:1], _numbers("(?:tmaFormat:|^format)", text)[:1]
    if not dimensions or not 1 <= dimensions[0] <= 5:
        return None
    rank = dimensions[0]
    address = re.search(r"gmem(?::|_address) +(0x[0-9a-f]{1,16}|0)$", text, re.MULTILINE)
    return Descriptor(
        _ELEMENT_BYTES[kind[0]] if kind and kind[0] < len(_ELEMENT_BYTES) else None,
        int(address[1], 16) if address else None,
        _numbers("^(?:Shape:|globalDim)", text)[:rank],
        (_numbers("^Stride:", text) or _numbers("^globalStrides", text)[1:])[: rank - 1],
        _numbers("^(?:tileShapes:|boxDim)", text)[:rank],
    )


def explain(descriptor: Descriptor) -> Iterator[str]:
    for stride in descriptor.bad_strides:
        if stride >= MAX_STRIDE_BYTES:
            wrap = _wrap(descriptor, stride)
            yield f"The stride {stride} is over TMA's limit of 2^40 bytes.{wrap}"
        else:
            yield f"The stride {stride} is not a multiple of 16 bytes, as TMA requires."
    if descriptor.address == 0:
        yield "The tensor's address is null, as that of an empty tensor is."
    elif descriptor.address and descriptor.address % 16:
        yield f"The tensor's address {descriptor.address:#x} is not aligned to 16 bytes."
    for extent in descriptor.shape:
        if not 1 <= extent <= MAX_EXTENT:
            empty = " An idle rank's empty batch does that." if extent == 0 else ""
            yield f"A dimension has {extent} elements, and TMA takes 1 to 2^32.{empty}"
    for extent in descriptor.box:
        if not 1 <= extent <= MAX_BOX:
            yield f"A box dimension has {extent} elements, and TMA takes 1 to {MAX_BOX}."


def _wrap(descriptor: Descriptor, stride: int) -> str:
    """Explains a stride that is a negative int32, widened to 64 bits and scaled to bytes."""
    size = descriptor.element_bytes
    for modulus in (2**61, 2**64):
        if size and (modulus - stride) % size == 0 and 0 < (modulus - stride) // size <= 2**31:
            wrapped = (stride - modulus) // size
            count = math.prod(descriptor.shape)
            if count % 2**32 != wrapped % 2**32:
                return (
                    f" It is a wrapped int32: {wrapped} elements, widened to 64 bits. The true "
                    f"stride is {wrapped + 2**32} elements, or that plus a multiple of 2^32."
                )
            shape, longest = descriptor.shape, max(descriptor.shape)
            factors = " x ".join(str(extent) for extent in shape if extent > 1)
            return (
                f" It is a wrapped int32: the element count {factors} = {count} does not fit in "
                f"31 bits, became {wrapped}, and was widened to 64 bits. The dimension of "
                f"{longest} overflows from {-(-(2**31) // (count // longest))} on."
            )
    return ""


def _numbers(label: str, text: str) -> list[int]:
    row = re.search(rf"{label} +\(?(\d{{1,20}}(?:[ ,]\d{{1,20}}){{0,4}})", text, re.MULTILINE)
    return [int(number) for number in re.split("[ ,]", row[1])] if row else []
