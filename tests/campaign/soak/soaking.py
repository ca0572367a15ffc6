"""Small campaigns, and soaks of them in this process."""

import json
from pathlib import Path

import yaml

from stress.campaign.series import Session
from stress.campaign.soak.campaign import soak
from stress.campaign.soak.coverage import Tried
from stress.campaign.soak.loading import load_text
from stress.campaign.soak.plan import SoakPlan
from stress.report.junit import JUNIT_NAME, junit
from stress.runner.interrupt import Interrupt
from stress.runner.run import Options
from tests.running import SMALL, merged


def campaign(*overrides, base=None, **section):
    text = yaml.safe_dump(merged(SMALL, base or {}) | {"soak": section})
    return load_text(text, "test.yaml", overrides)


def draws(space, count):
    drawn, trials = Tried(), []
    for index in range(count):
        trials.append(space.draw(index, drawn, healthy=bool(trials) and trials[-1].lethal))
        drawn.add(trials[-1].cell, trials[-1].hollow)
    return trials


def run_soak(cluster, out, loaded, say=lambda line: None, interrupt=None, run_id="s", **plan):
    session = Session(Options(out=str(out), run_id=run_id), cluster, interrupt or Interrupt(), say)
    return soak(SoakPlan(loaded=loaded, renderers={JUNIT_NAME: junit}, **plan), session).as_json()


def stored(folder):
    return json.loads((Path(folder) / "verdict.json").read_text())


def ledger(folder):
    parts = sorted(Path(folder).glob("ledger/*.jsonl"))
    return [json.loads(line) for part in parts for line in part.read_text().splitlines()]
