"""Names that have moved to `stress.faults` and `stress.fields`."""

from stress.faults.corrupt import Corrupt as Corrupt
from stress.faults.cuda_error import KernelFault as KernelFault
from stress.faults.gpu_pressure import FillMemory as FillMemory
from stress.faults.gpu_pressure import SmContention as SmContention
from stress.faults.skip import Skip as Skip
from stress.faults.stall import Delay as Delay
from stress.faults.stall import Freeze as Freeze
from stress.faults.stall import Hang as Hang
from stress.fields.steps import START_PHASES as START_PHASES
from stress.fields.steps import STEP_PHASES as STEP_PHASES
