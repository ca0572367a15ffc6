"""Names each piece of a layer, so that an error can say in which one it came up."""

import contextlib
from collections.abc import Callable, Iterator

import torch

from stress.fields.steps import Operation

_ATTRIBUTE = "epstress_operation"


class Operations:
    """A GPU reports a kernel's fault to some later call. With `sync`, there is no later call."""

    def __init__(
        self, sync: bool = False, at_end: Callable[[Operation], None] = lambda operation: None
    ) -> None:
        self.sync = sync
        self._at_end = at_end

    @contextlib.contextmanager
    def __call__(self, operation: Operation, sync: bool = False) -> Iterator[None]:
        """They must not nest, or the inner one would take the outer one's kernels for checks."""
        with _named(Operation.CHECKS):
            self._at_end(Operation.CHECKS)
            if self.sync:
                torch.cuda.synchronize()
        with _named(operation):
            yield
            self._at_end(operation)
            if self.sync or sync:
                torch.cuda.synchronize()


def operation_of(error: BaseException) -> Operation | None:
    return getattr(error, _ATTRIBUTE, None)


@contextlib.contextmanager
def _named(operation: Operation) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        setattr(error, _ATTRIBUTE, operation)
        raise
