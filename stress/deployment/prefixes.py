"""What `sudo` and `env` at the start of a command do to its environment."""

import re
from collections.abc import Sequence

from stress.deployment.shell.values import Word

_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
# These start the rest of the command on the same host, with the environment that they were given.
_TRANSPARENT = {"exec", "nohup", "setsid", "time"}
# For each prefix, the options whose value is the next word.
_TAKES_A_VALUE = {
    "sudo": re.compile(
        r"-[A-Za-z]*[CDghpRrTtUu]|--(user|group|host|prompt|chdir|chroot|role|type|close-from)"
    ),
    "env": re.compile(r"-i?[uC]|--(unset|chdir)"),
}
_SUDO_KEEPS_ALL = re.compile(r"-[AbHknPSs]*E[A-Za-z]*")


def through_prefixes(
    environment: dict[str, Word], words: Sequence[Word]
) -> tuple[dict[str, Word], int]:
    """The environment that the first other word gets, and that word's place.

    `sudo` is taken to have its usual `env_reset`, which drops every variable that an engine reads.
    """
    texts, at = [word.text for word in words], 0
    while at < len(texts):
        prefix = texts[at].rpartition("/")[2]
        if prefix in _TRANSPARENT:
            at += 1
            continue
        if prefix not in _TAKES_A_VALUE:
            break
        options: list[tuple[str, str]] = []
        assigned: dict[str, Word] = {}
        at += 1
        while at < len(texts):
            if found := _ASSIGNMENT.fullmatch(texts[at]):
                assigned[found[1]] = words[at]._replace(text=found[2])
            elif _TAKES_A_VALUE[prefix].fullmatch(texts[at]) and at + 1 < len(texts):
                options.append((texts[at], texts[at + 1]))
                at += 1
            elif texts[at].startswith("-"):
                name, _, value = texts[at].partition("=")
                options.append((name, value))
            else:
                break
            at += 1
        keep = _kept_by_sudo if prefix == "sudo" else _kept_by_env
        environment = keep(environment, options) | assigned
    return environment, at


def _kept_by_sudo(environment: dict[str, Word], options: list[tuple[str, str]]) -> dict[str, Word]:
    listed = {n for name, value in options if name == "--preserve-env" for n in value.split(",")}
    if "" in listed or any(_SUDO_KEEPS_ALL.fullmatch(name) for name, _ in options):
        return environment
    return {name: word for name, word in environment.items() if name in listed}


def _kept_by_env(environment: dict[str, Word], options: list[tuple[str, str]]) -> dict[str, Word]:
    if any(name in ("-", "-i", "-iu", "--ignore-environment") for name, _ in options):
        return {}
    unset = {value for name, value in options if name in ("-u", "--unset")}
    return {name: word for name, word in environment.items() if name not in unset}
