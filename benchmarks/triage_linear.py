"""Whether any line takes triage more than linear time.

Seeded fragments of messages and prefixes are repeated into one line, or into many, and each input
is timed beside one that is 8 times as long. Exits with 1 if one takes over 16 times as long.
"""

import argparse
import io
import random
import sys
import time

from stress.triage.decode.matching import SIGNATURES
from stress.triage.diagnose.diagnosis import triage

GROWTH = 8
MAX_SLOWDOWN = 2 * GROWTH
SMALL_BYTES = 40_000
CUES = [cue for signature in SIGNATURES for cue in signature.cues]
FRAGMENTS = [
    *' \t\r\n\\[](){}|:,.=-/>&#%"`0aP\0',
    *("\x1b[", "\x1b]", "^[[", "[0m", "](http://", '{"log": "', "[rank1]:", "(W pid=1", "pod/"),
    *("2026-02-03 04:05:06", "50%|", "DeepEP timeout for barrier, ", "rank 1, ", "Error: "),
    *("Traceback (most recent call last):\n", 'File "deep_ep", line 1, in a\n', "vllm serve "),
    *("--tp 8 \\\n", "[Rank 1] WorkNCCL(SeqNum=1, ", "except ", "I got no ", "Xid (", "Stride: "),
]


def seconds(unit: str, size_bytes: int, cue: str, repeats: int) -> float:
    data = f"{cue} {unit * (size_bytes // len(unit))} {cue}".encode()
    times = []
    for _ in range(repeats):
        start = time.process_time()
        triage(io.BytesIO(data))
        times.append(time.process_time() - start)
    return min(times)


def slowdown(unit: str, cue: str, repeats: int) -> tuple[float, float]:
    small = seconds(unit, SMALL_BYTES, cue, repeats)
    large = seconds(unit, GROWTH * SMALL_BYTES, cue, repeats)
    return large / max(small, 0.002), large


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--inputs", type=int, default=300)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    rng = random.Random(options.seed)
    units = [*FRAGMENTS]
    while len(units) < options.inputs:
        units.append("".join(rng.choices([*FRAGMENTS, *rng.sample(CUES, 8)], k=rng.randint(2, 4))))
    results = []
    for unit in units:
        cue = rng.choice(CUES)
        result = slowdown(unit, cue, 1)
        # Once can be another process's doing.
        results.append((*(slowdown(unit, cue, 3) if result[0] > GROWTH * 1.5 else result), unit))
    worst, slowest = max(results), max(results, key=lambda result: result[1])
    print(f"{len(units)} inputs, each also {GROWTH} times as long")
    print(f"worst growth: {worst[0]:.1f} times, for {worst[2]!a}")
    print(f"slowest: {slowest[1]:.2f} s for {GROWTH * SMALL_BYTES} bytes of {slowest[2]!a}")
    return int(worst[0] > MAX_SLOWDOWN)


if __name__ == "__main__":
    sys.exit(main())
