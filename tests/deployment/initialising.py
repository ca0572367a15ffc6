"""Runs `epstress init` in this process."""

import json

from click.testing import CliRunner

from stress.cli.init import command

VLLM = "vllm serve deepseek-ai/DeepSeek-V3 -ep --all2all-backend deepep_low_latency"
SGLANG = "python -m sglang.launch_server --model-path /m/Kimi-K2 --moe-a2a-backend deepep"


class Written(dict):
    """The JSON document."""

    def __getitem__(self, path):
        """A dotted path is that of a key of the resolved scenario."""
        if path in self:
            return super().__getitem__(path)
        value = super().__getitem__("resolved")
        for key in path.split("."):
            value = value[key]
        return value

    @property
    def shape(self):
        return self["topology.nodes"], self["topology.ranks_per_node"]

    def says(self, section, text):
        return any(text in line for line in self[section])


def init_file(folder, launch, *options):
    arguments = ["--scenario", str(folder / "out.yaml"), "--json", str(launch), *options]
    result = CliRunner().invoke(command, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return Written(json.loads(result.stdout))


def init(folder, text, *options, **files):
    """Each of `files` is put beside the launch, with a dot for the last `_` in its name."""
    for name, content in {"launch_sh": text, **files}.items():
        (folder / ".".join(name.rsplit("_", 1))).write_bytes(content.encode())
    return init_file(folder, folder / "launch.sh", *options)
