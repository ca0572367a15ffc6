"""What can be checked of cluster/ without a cluster."""

import re
import shlex
import shutil
import subprocess
import sys

import kubernetes_validate
import pytest
import yaml

from cluster import accept
from stress.cli import group
from stress.limits import predict
from stress.scenario.loading import load_scenario
from tests.running import ROOT

FOLDER = ROOT / "cluster"


def parsed(words):
    """The parameters of an epstress command, and the scenario that it would run."""
    with group.make_context("epstress", list(words)) as context:
        given = group.get_command(context, words[0]).make_context(words[0], words[1:]).params
    return given, given.get("source") and load_scenario(given["source"], given["overrides"])


@pytest.mark.parametrize("name", ["rayjob.yaml", "rayjob-gb200.yaml"])
def test_a_rayjob_has_valid_pods_that_fit_its_scenario(name):
    job = list(yaml.safe_load_all((FOLDER / name).read_text()))[-1]["spec"]
    (workers,) = job["rayClusterSpec"]["workerGroupSpecs"]
    for pods in (job["rayClusterSpec"]["headGroupSpec"], workers):
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {}, **pods["template"]}
        kubernetes_validate.validate(pod, "1.34", strict=True)
    given, scenario = parsed(shlex.split(job["entrypoint"])[1:])
    gpus = workers["template"]["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"]
    topology = scenario.topology
    assert (topology.nodes, topology.ranks_per_node) == (workers["replicas"], int(gpus))
    assert given["out"].startswith("s3://")
    assert list(predict(scenario)) == []


@pytest.mark.parametrize("name", ["rayjob.yaml", "rayjob-gb200.yaml"])
def test_a_rayjob_gets_http_probes_and_sees_its_rdma_counters(name):
    cluster = list(yaml.safe_load_all((FOLDER / name).read_text()))[-1]["spec"]["rayClusterSpec"]
    assert tuple(map(int, cluster["rayVersion"].split("."))) >= (2, 53)
    pod = cluster["workerGroupSpecs"][0]["template"]["spec"]
    # With any other policy, a pod on the host's network cannot look up the head's service.
    assert (pod["hostNetwork"], pod["dnsPolicy"]) == (True, "ClusterFirstWithHostNet")


def test_the_image_gets_the_programs_that_kuberay_and_the_probe_call(tmp_path):
    """The Dockerfile's own steps, where there is a `python3`, and a stand-in for `apt-get`."""
    text = (FOLDER / "Dockerfile").read_text().replace("\\\n", "")
    *steps, last = re.findall(r"(?m)^RUN (.*)", text)
    assert "cluster/install.py" in last and "pip install" not in text
    programs = {"apt-get": f'echo "$@" >> {tmp_path}/asked', "dpkg-query": "", "rm": ""}
    for name, body in {**programs, "python3": f'exec {sys.executable} "$@"'}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "chmod").symlink_to(shutil.which("chmod"))
    script = "\n".join([*steps, "python -c 'print(6 * 7)'"])
    script = re.sub(r"/usr/local/bin/|/tmp/", f"{tmp_path}/", script)
    done = subprocess.run(
        ["/bin/sh", "-ec", script], env={"PATH": str(tmp_path)}, capture_output=True, text=True
    )
    assert (done.stdout, done.stderr) == ("42\n", "")
    assert (tmp_path / "asked").read_text().split()[-2:] == ["wget", "perftest"]


@pytest.mark.parametrize("step", accept.STEPS, ids=lambda step: step.name)
def test_each_acceptance_step_is_a_valid_command_within_the_limits(step):
    _, scenario = parsed(accept.arguments(step, "out", rehearse=False))
    assert step.command[0] != "run" or list(predict(scenario)) == []


def test_the_slurm_script_explains_its_use():
    done = subprocess.run(["bash", FOLDER / "epstress.sbatch"], capture_output=True, text=True)
    assert (done.returncode, done.stderr[:13]) == (2, "usage: sbatch")
