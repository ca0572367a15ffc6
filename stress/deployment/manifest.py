"""Finds the containers of a Kubernetes manifest or a Compose file, at any depth.

It goes by shape and not by kind, since every operator wraps a pod's template in its own way.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

import yaml

from stress.deployment.launch import Surroundings
from stress.deployment.shell.files import variables_in
from stress.deployment.shell.interpreter import Context
from stress.deployment.shell.syntax import Source, too_much
from stress.deployment.shell.values import Word, unknown
from stress.errors import BadInput
from stress.machine.environment import is_secret

_NOT_THE_SERVER = re.compile(r"initContainers|lifecycle|healthcheck|\w+Probe")
# Where a group of pods that serve together has its size. A Deployment's pods each serve alone.
_GROUP_SIZES = (
    ("leaderWorkerTemplate", "size"),
    ("leaderWorkerSet", "size"),
    ("multinode", "nodeCount"),
)
_KIND_SIZES = {"StatefulSet": "replicas", "Job": "parallelism"}
_REFERENCE = re.compile(r"\$\$(?=\()|\$\((\w+)\)")
_INTERPOLATION = re.compile(r"\$(?:\$|([A-Za-z_]\w*)|\{(\w+)(?:(:?[-?])([^{}]{0,500}))?\})")
Entries = dict[str, yaml.Node]


@dataclass(frozen=True)
class Container:
    # Its arguments, or a line of shell.
    command: list[Word] | Word
    environment: dict[str, Word]
    around: Surroundings


def is_manifest(text: str) -> bool:
    first = re.search(r"^[ \t]*([^#\s].*)", text, re.MULTILINE)
    return bool(first and re.match(r'---|%YAML|\{\s*("|$)|[\w"]+:(\s|$)', first[1]))


def containers(text: Word, environment: dict[str, Word], context: Context) -> list[Container]:
    """Raises `BadInput`."""
    source = Source.at(text.origin)
    try:
        documents = list(yaml.compose_all(text.text, yaml.SafeLoader))
        reader = _Reader(source, context, documents)
        return [one for node in documents for one in reader.walk(node, environment, Surroundings())]
    except RecursionError:
        raise BadInput(f"{source.file}: nests too deep to follow") from None
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        line = source.line + (mark.line if mark else 0)
        hint = ". If it is a template, render it first" if "{{" in text.text else ""
        problem = getattr(error, "problem", None) or getattr(error, "reason", "")
        hint = hint or ". Indent with spaces, not tabs" * ("'\\t'" in str(problem))
        raise BadInput(f"{source.file}:{line}: not valid YAML: {problem}{hint}") from None


class _Reader:
    def __init__(self, source: Source, context: Context, documents: list[yaml.Node]) -> None:
        self._source, self._context = source, context
        self._config_maps: dict[str, dict[str, Word]] = {}
        # What Compose fills in throughout its file. None for Kubernetes.
        self._outside: dict[str, str] | None = None
        if any("services" in self._entries(node) for node in documents):
            beside = variables_in(context.files.read(".env"))
            self._outside = {name: word.text for name, word in beside.items()} | context.given
        for node in documents:
            if self._text(node, "kind") == "ConfigMap":
                data = self._words(self._at(node, "data"))
                self._config_maps[self._text(node, "metadata", "name")] = data
                for name, content in data.items():
                    context.files.write(name, content)

    def walk(
        self, node: yaml.Node, environment: dict[str, Word], around: Surroundings
    ) -> Iterator[Container]:
        for item in self._items(node):
            yield from self.walk(item, environment, around)
        if not (entries := self._entries(node)):
            return
        own_size = ("spec", _KIND_SIZES.get(self._text(node, "kind"), ""))
        for path in (*_GROUP_SIZES, own_size):
            around = replace(around, nodes=self._word(self._at(node, *path)) or around.nodes)
        if size := self._word(self._at(node, "leaderWorkerTemplate", "size")):
            index = size._replace(text=unknown("LWS_WORKER_INDEX"))
            leader = size._replace(text=unknown("LWS_LEADER_ADDRESS"))
            injected = {"LWS_WORKER_INDEX": index, "LWS_LEADER_ADDRESS": leader}
            environment = environment | injected | {"LWS_GROUP_SIZE": size}
        for kind, name in (
            (k, n) for k in ("requests", "limits") for n in ("nvidia.com/gpu", "gpu")
        ):
            gpus = self._word(self._at(node, "resources", kind, name))
            around = replace(around, gpus_per_node=gpus or around.gpus_per_node)
        environment = self._environment(entries, environment)
        if entries.keys() & {"command", "args", "entrypoint"}:
            yield Container(self._command(entries, environment), environment, around)
            return
        for key, child in entries.items():
            if not _NOT_THE_SERVER.fullmatch(key):
                yield from self.walk(child, environment, around)

    def _command(self, entries: Entries, environment: dict[str, Word]) -> list[Word] | Word:
        parts = [entries[key] for key in ("entrypoint", "command", "args") if key in entries]
        image = self._word(entries.get("image"))
        own = [*filter(None, map(self._word, (i for part in parts for i in self._items(part))))]
        words = [self._expanded(word, environment) for word in own]
        line = next(filter(None, map(self._word, parts[::-1])), None)
        first = words[0].text if words else line.text.split(" ")[0] if line else ""
        has_program = "entrypoint" in entries or (
            "command" in entries and not re.match(r"-|[^/.].*/", first)
        )
        if image and not has_program and "vllm-openai" in image.text:
            words = [Word("vllm", image.origin), Word("serve", image.origin), *words]
        if line is None:
            return words
        # Compose takes a string too.
        before = "".join(f"{word.text} " for word in words)
        return line._replace(text=before + line.text.replace("\n", " \\\n"))

    def _environment(self, entries: Entries, outer: dict[str, Word]) -> dict[str, Word]:
        found = dict(outer)
        for item in self._items(entries.get("envFrom")):
            found |= self._config_map(item, "configMapRef")
        listed = entries.get("env_file")
        for node in (self._items(listed) or [listed]) if listed else ():
            if path := self._word(node) or self._word(self._at(node, "path")):
                file = self._context.files.read(path.text)
                self._spend(len(file.text) // 16 if file else 0)
                found |= variables_in(file)
                if file is None:
                    self._context.skipped[f"{path.origin}: its env_file is not here"] = None
        for key in ("envs", "env", "environment"):
            found |= self._words(entries.get(key))
            for item in self._items(entries.get(key)):
                if pair := self._word(item):
                    name, has_value, text = pair.text.partition("=")
                    found[name] = pair._replace(text=text if has_value else unknown(name))
                elif named := self._word(self._at(item, "name")):
                    found[named.text] = self._value(item, named, found)
        for name, word in found.items():
            if is_secret(name, "") and not word.text.isdecimal():
                found[name] = word._replace(text=unknown(name))
            elif name in self._context.given and word.text == unknown(name):
                found[name] = word._replace(text=self._context.given[name])
        return found

    def _value(self, item: yaml.Node, name: Word, environment: dict[str, Word]) -> Word:
        if (source := self._at(item, "valueFrom")) is None:
            value = self._word(self._at(item, "value")) or name._replace(text="")
            return self._expanded(value, environment)
        key = self._text(source, "configMapKeyRef", "key")
        elsewhere = name._replace(text=unknown(name.text))
        return self._config_map(source, "configMapKeyRef").get(key, elsewhere)

    def _config_map(self, node: yaml.Node, reference: str) -> dict[str, Word]:
        name = self._word(self._at(node, reference, "name"))
        if name and name.text not in self._config_maps:
            self._context.skipped[f"{name.origin}: its ConfigMap is not in this file"] = None
        return self._config_maps.get(name.text, {}) if name else {}

    def _expanded(self, word: Word, environment: dict[str, Word]) -> Word:
        """Kubernetes fills in `$(NAME)`. Other names in lower case are programs, for a shell."""

        def value(found: re.Match[str]) -> str:
            if (name := found[1]) is None:
                return "$"
            text = environment[name].text if name in environment else self._context.given.get(name)
            self._spend(len(text or "") // 16)
            return text if text is not None else unknown(name) if name.isupper() else found[0]

        return word._replace(text=_REFERENCE.sub(value, word.text))

    def _interpolated(self, found: re.Match[str]) -> str:
        name, operator = found[1] or found[2], found[3] or ""
        if name is None:
            return "$"
        text = (self._outside or {}).get(name)
        self._spend(1 + len(text or "") // 16)
        if operator.endswith("-") and (text is None or (operator == ":-" and not text)):
            self._context.defaulted[name] = None
            text = found[4]
        return unknown(name) if text is None or is_secret(name, "") else text

    def _spend(self, work: int) -> None:
        """Aliases can make a small file stand for a huge one."""
        self._context.work_left -= work
        if self._context.work_left < 0:
            raise too_much(self._source)

    def _entries(self, node: yaml.Node | None) -> Entries:
        pairs = node.value if isinstance(node, yaml.MappingNode) else ()
        self._spend(len(pairs) // 8)
        own = {key.value: value for key, value in pairs if isinstance(key, yaml.ScalarNode)}
        base = own.pop("<<", None)
        for other in (self._items(base) or [base]) if base else ():
            self._spend(1)
            own = self._entries(other) | own
        return own

    def _items(self, node: yaml.Node | None) -> list[yaml.Node]:
        items: list[yaml.Node] = node.value if isinstance(node, yaml.SequenceNode) else []
        self._spend(1 + len(items))
        return items

    def _at(self, node: yaml.Node | None, *path: str) -> yaml.Node | None:
        for key in path:
            node = self._entries(node).get(key)
        return node

    def _word(self, node: yaml.Node | None) -> Word | None:
        if not isinstance(node, yaml.ScalarNode):
            return None
        line = self._source.line + node.start_mark.line + (node.style in ("|", ">"))
        text = node.value
        if self._outside is not None:
            text = _INTERPOLATION.sub(self._interpolated, text)
        return Word(text, f"{self._source.file}:{line}")

    def _words(self, node: yaml.Node | None) -> dict[str, Word]:
        words = ((key, self._word(value)) for key, value in self._entries(node).items())
        return {key: word for key, word in words if word}

    def _text(self, node: yaml.Node, *path: str) -> str:
        return word.text if (word := self._word(self._at(node, *path))) else ""
