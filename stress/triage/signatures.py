"""The old path of these names, for `stress.launch.alarms`."""

from stress.triage.decode.matching import CUES
from stress.triage.decode.signatures.model import LogSignature as Signature
from stress.triage.decode.signatures.model import MessageRole as Role
from stress.triage.decode.signatures.model import squeeze

__all__ = ["CUES", "Role", "Signature", "squeeze"]
