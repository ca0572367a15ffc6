"""Names that have moved to `stress.faults`."""

from stress.faults.link import Flap, Loss, Partition, Throttle
from stress.faults.node import FreezeNode as FreezeNode
from stress.faults.node import KillNode as KillNode

AnyNetworkFault = Partition | Loss | Throttle | Flap
