"""The public Python of epstress. Everything else may change between releases."""

from stress.errors import CannotStart
from stress.exchange.protocol import PROTOCOL_VERSION, Batch, Exchange, Received, Setup

__all__ = ["PROTOCOL_VERSION", "Batch", "CannotStart", "Exchange", "Received", "Setup"]
