"""The public Python of epstress. Everything else may change between releases."""

from stress.errors import BadInput, CannotStart
from stress.exchange.protocol import PROTOCOL_VERSION, Batch, Exchange, Received, Setup
from stress.triage.diagnosis import triage
from stress.triage.findings import Diagnosis

__all__ = [
    "PROTOCOL_VERSION",
    "BadInput",
    "Batch",
    "CannotStart",
    "Diagnosis",
    "Exchange",
    "Received",
    "Setup",
    "triage",
]
