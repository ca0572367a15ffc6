"""Messages of vLLM, SGLang, Ray, launchers and the operating system."""

from stress.kinds import FailureKind as Kind
from stress.kinds import Phase
from stress.triage.signatures.model import Role, Signature

# fmt: off
CHECKS = (
    Signature("dummy_batch_too_large", Kind.DP_BATCH_MISMATCH, Role.FAULT,
              ("Do not capture num_reqs > max_num_reqs",)),
    Signature("kv_cache_memory", Kind.OUT_OF_MEMORY, Role.FAULT,
              ("No available memory for the cache blocks", "Not enough memory. Please try to",
               "is less than desired GPU memory utilization", "than the available KV cache memory",
               "maximum number of tokens that can be stored in KV cache"),
              phase=Phase.INIT),
    Signature("kv_pool", Kind.OUT_OF_MEMORY, Role.FAULT,
              ("Prefill out of memory", "Decode out of memory. Try to lower",
               "Out of memory. Try to lower your batch size")),
    Signature("host_memory", Kind.OUT_OF_MEMORY, Role.FAULT,
              ("Out of memory: Killed process", "Out of memory: Kill process", "invoked oom-killer",
               "oom-kill:constraint", "OOMKilled", "oom_kill event", "oom-kill event",
               "due to the node running low on memory", "killed due to memory pressure",
               "ray.exceptions.OutOfMemoryError", "DefaultCPUAllocator: can't allocate memory",
               "DefaultCPUAllocator: not enough memory", "std::bad_alloc",
               "[Errno 12] Cannot allocate memory"),
              unless=r"oomkilled \W{1,4} false"),
    Signature("wrong_result", Kind.WRONG_RESULT, Role.FAULT,
              ("Tensor-likes are not close", "Tensor-likes are not equal",
               "Detected errors during sampling! NaN",
               "Error: probability tensor contains either")),
    Signature("nccl_tests_wrong", Kind.WRONG_RESULT, Role.FAULT, ("Out of bounds values :",),
              needs=r"\d failed"),
    Signature("engine_watchdog", Kind.STALL, Role.WAIT, ("Watchdog timeout (",)),
    Signature("engine_timeout", Kind.STALL, Role.WAIT,
              ("Engine iteration timed out", "TimeoutError: RPC call to", "RayChannelTimeoutError",
               "Hang detected on rank")),
)

PROCESSES = (
    Signature("killed", Kind.PROCESS_DIED, Role.DEATH,
              ("Signal 9 (SIGKILL)", "signal SIGKILL", "signal 9 (Killed)", "exitcode: -9",
               "exit code -9", "exit code 137", "DUE TO TIME LIMIT", "DUE TO PREEMPTION",
               "DUE TO NODE FAILURE"),
              unless=r"sending | closing"),
    Signature("crashed", Kind.PROCESS_DIED, Role.DEATH,
              ("Segmentation fault", "Segfault encountered", "SIGSEGV", "Caught signal 11",
               "Fatal Python error: Bus error", "Bus error (core dumped)", "(SIGBUS)",
               "Caught signal 7", "exitcode: -11", "exit code -11", "segfault at",
               "Illegal instruction (core dumped)", "Fatal Python error: Illegal instruction",
               "Fatal Python error: Floating point exception"),
              unless=r"common causes | potential root causes | such as sigsegv"),
    Signature("worker_died", Kind.PROCESS_DIED, Role.DEATH,
              ("died unexpectedly", "ActorDiedError", "RayActorError", "WorkerCrashedError",
               "NodeDiedError", "A worker died or was killed", "has been marked dead",
               "Worker exit type: SYSTEM_ERROR", "ActorUnavailableError", "died, exit code:",
               "scheduler is dead", "crashed with exit code"),
              unless=r"error raised in its creation task"),
    Signature("aborted", Kind.PROCESS_DIED, Role.AFTERMATH,
              ("Fatal Python error: Aborted", "Aborted (core dumped)", "(SIGABRT)",
               "SIGABRT received", "signal SIGABRT", "signal 6 (Aborted)", "ChildFailedError",
               "failed (exitcode:", "ProcessExitedException", "EngineDeadError",
               "Received sigquit from a child", "SIGQUIT received",
               "Child process unexpectedly failed", "Engine core initialization failed",
               "WorkerProc initialization failed", "Engine process failed to start",
               "exited on signal", "mpirun detected that one or more processes exited",
               "Exited with exit code"),
              unless=r"exit code 0"),
)
# fmt: on
