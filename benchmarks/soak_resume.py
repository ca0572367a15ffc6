"""A soak by `ray job submit` in the lab: stopped, killed, and resumed each time.

python benchmarks/soak_resume.py
"""

import contextlib
import json
import sys
import tempfile
import time
from pathlib import Path
from xml.etree import ElementTree

import psutil

sys.path.insert(0, str(Path(__file__).parents[1]))
from stress.campaign.soak.coverage import Tried
from stress.campaign.soak.loading import load_campaign
from stress.scenario.loading import load_scenario
from tests.lab.harness import Lab

TRIALS = 24
PATIENCE_S = 300
CAMPAIGN = """
topology: {nodes: 2, ranks_per_node: 2}
model: {hidden: 256, layers: 2, num_experts: 32, num_topk: 4}
workload: {steps: 12, max_tokens_per_rank: 32}
deadlines: {step: 20s}
soak:
  stall_deadline: 3s
  vary:
    model.dtype: [bf16, fp8]
    route: [direct, rail]
  batches: {full: 1, one_empty: 1, ragged: 1}
  faults:
    none: 2
    kill: 1
    corrupt: 1
    partition: 0.5
    outage: {kind: partition, duration: 500ms}
    kill_node: 0.1
"""


def verdict(folder):
    path = folder / "verdict.json"
    return json.loads(path.read_text()) if path.exists() else {"trials": 0}


def await_trial(folder, number):
    """Until that many have been counted and the next is under way."""
    end_s = time.monotonic() + PATIENCE_S
    while not list(folder.glob(f"trials/*-{number:06d}/verdict.json")):
        if time.monotonic() > end_s:
            sys.exit(f"trial {number} never began: {verdict(folder).get('reason')}")
        time.sleep(0.02)


def driver_of(campaign):
    """The lab is this process's own, and the driver is among its descendants."""
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.cmdline()[1:5] == ["-m", "stress", "soak", str(campaign)]:
                return process
    sys.exit("the job has no driver")


def submit_three_times(lab, campaign, folder):
    soak = ["python", "-m", "stress", "soak", campaign, "--trials", TRIALS, "--resume"]
    soak += ["--out", folder.parent, "--run-id", folder.name]
    submit = ["ray", "job", "submit", "--working-dir", "."]
    lab.output(*submit, "--no-wait", "--submission-id", "stopped", "--", *soak)
    await_trial(folder, 4)
    lab.output("ray", "job", "stop", "stopped")
    after = verdict(folder)
    yield f"stopped after {after['trials']} trials: {after['reason']}", not after["finished"]
    lab.output(*submit, "--no-wait", "--submission-id", "killed", "--", *soak)
    await_trial(folder, after["trials"] + 2)
    driver_of(campaign).kill()
    after = verdict(folder)
    yield f"killed after {after['trials']} trials", after["verdict"] == "inconclusive"
    done = lab.run(*submit, "--", *soak, timeout_s=2 * PATIENCE_S)
    print(done.stdout)
    yield "the third job succeeds", done.returncode == 0
    yield "no rule is left on the switch", lab.rules() == []


def consistency(campaign, folder):
    result, space = verdict(folder), load_campaign(str(campaign)).space
    parts = sorted(folder.glob("ledger/*.jsonl"))
    ledger = [json.loads(line) for part in parts for line in part.read_text().splitlines()]
    yield result["reason"], (result["verdict"], result["resumes"]) == ("pass", 2)
    numbers = [entry["number"] for entry in ledger]
    yield "each number is counted once", numbers == list(range(result["trials"]))
    counted = {entry["run_id"] for entry in ledger}
    passed = {one.name for one in folder.glob("trials/*") if verdict(one).get("verdict") == "pass"}
    cut = len(list(folder.glob("trials/*"))) - len(counted)
    yield f"the trials that passed are those counted; {cut} were cut short", passed == counted
    drawn, healthy, same = Tried(), False, True
    for index, entry in enumerate(entry for entry in ledger if entry["role"] == "drawn"):
        trial = space.draw(index, drawn, healthy)
        same &= load_scenario(folder / "trials" / entry["run_id"]) == trial.scenario
        drawn.add(trial.cell, trial.hollow)
        healthy = trial.lethal
    yield "they are the trials of a soak that is never stopped", same
    suite = ElementTree.parse(folder / "junit.xml").getroot()
    yield "junit.xml agrees", (suite.get("failures"), suite.get("errors")) == ("0", "0")


def main():
    out, missed = Path(tempfile.mkdtemp(prefix="epstress-soak-")), False
    (campaign := out / "lab.yaml").write_text(CAMPAIGN)
    lab = Lab(2)
    try:
        checks = list(submit_three_times(lab, campaign, out / "soak"))
    finally:
        lab.close()
    for said, holds in (*checks, *consistency(campaign, out / "soak")):
        missed |= not holds
        print(f"{'ok' if holds else 'MISSED':6}  {said}")
    sys.exit(missed)


if __name__ == "__main__":
    main()
