"""Use epstress as a user's program would, and write down what came back.

    python probe.py CHECKOUT GROUP OUTPUT

It runs in an unpacked archive. The recorder runs it on a release, and the tests run it on the
current code. Of epstress, it may know only the command line, `stress.cli:main` and `stress.api`.
"""

import collections
import contextlib
import csv
import dataclasses
import inspect
import io
import json
import shlex
import shutil
import socket
import subprocess
import sys
import traceback
from functools import partial
from pathlib import Path
from unittest import mock
from xml.etree import ElementTree

import click
import yaml

TABLES = ("runs", "ranks", "phases", "traffic", "faults", "failures", "nics", "xids")
NAMED_QUERIES = (
    "runs",
    "failures-by-kind",
    "timeouts-by-node",
    "launch-failures-by-version",
    "slowest-links",
    "latency-by-run",
)
RESULT_ATTRIBUTES = (
    *("verdict", "passed", "reason", "outcome", "failure", "culprit"),
    *("run_id", "path", "steps_completed", "stragglers"),
)


def epstress(line):
    """Run a command in this process. Returns its exit code, stdout and stderr."""
    from stress.cli import main

    streams = [io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in range(2)]
    with (
        mock.patch.object(sys, "argv", ["epstress", *shlex.split(line)]),
        contextlib.redirect_stdout(streams[0]),
        contextlib.redirect_stderr(streams[1]),
    ):
        try:
            code = main()
        except SystemExit as ended:
            code = ended.code
    return int(code or 0), *(stream.buffer.getvalue().decode() for stream in streams)


def epstress_process(line):
    command = [sys.executable, "-m", "stress", *shlex.split(line)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    return done.returncode, done.stdout, done.stderr


def with_json(line, run=epstress):
    code, stdout, stderr = run(f"{line} --json")
    return {"exit": code, "json": json.loads(stdout) if stdout else None, "stderr": stderr}


def with_text(line):
    code, stdout, stderr = epstress(line)
    return {"exit": code, "printed": bool(stdout.strip()), "stderr": stderr}


@contextlib.contextmanager
def refusing_address():
    """A port of our own that nothing listens on. A command reads its input, and cannot start."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{holder.getsockname()[1]}"


def plain(value):
    """An object of `stress.api` as JSON, by its public attributes."""
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if value is None or isinstance(value, str | int | float | dict):
        return value
    names = (name for name in dir(value) if not name.startswith(("_", "model_")))
    members = {name: getattr(value, name) for name in names}
    return {name: plain(member) for name, member in members.items() if not callable(member)}


def stored():
    return sorted(path.name for path in Path("stored").iterdir())


# What a program may pass in. Each entry is a path and its rule: what it `accepts`, whether it is
# `required`, its `default`, and its `min` and `max`.


def commands():
    # Catching the group as `main` calls it needs no knowledge of where it is defined.
    with mock.patch.object(click.Command, "main", autospec=True, return_value=0) as called:
        epstress("--help")
    return dict(command_rules("epstress", called.call_args.args[0]))


def command_rules(path, command, parent=None):
    context = click.Context(command, parent, **command.context_settings)
    yield path, {}
    positions = 0
    for parameter in command.get_params(context):
        about = parameter.to_info_dict()
        kind = about["type"]
        rule = {"required": about["required"], "accepts": list(kind.get("choices", ()))}
        rule["accepts"].append("<no value>" if about.get("is_flag") else "<a value>")
        if about["multiple"] or about["nargs"] == -1:
            rule["accepts"].append("<many>")
        rule |= {key: kind[key] for key in ("min", "max") if kind.get(key) is not None}
        if about["default"] not in (None, False):
            rule["default"] = str(about["default"])
        names = [*about["opts"], *about["secondary_opts"]]
        if isinstance(parameter, click.Argument):
            positions += 1
            names = [f"argument-{positions}"]
        yield from ((f"{path}/{name}", rule) for name in names)
    if isinstance(command, click.Group):
        for name in command.list_commands(context):
            yield from command_rules(f"{path}/{name}", command.get_command(context, name), context)


def keys():
    rules = {}
    for kind in ("scenario", "campaign"):
        schema = with_json(f"schema {kind}")["json"]
        add_keys(rules, kind, schema, schema)
    return {path: rule | {"accepts": sorted(rule["accepts"])} for path, rule in rules.items()}


def add_keys(rules, path, node, schema):
    """A fault or a routing is named by its kind, as in `scenario/faults/[]/kind=kill/rank`."""
    if not isinstance(node, dict):
        return
    node = resolved(node, schema)
    accepts = rules.setdefault(path, {"accepts": set()})["accepts"]
    types = node.get("type", [])
    types = [types] if isinstance(types, str) else types
    # A string with a pattern or a list of values is not any string.
    narrow = {"pattern", "enum", "const"} & node.keys()
    accepts.update(f"<{name}>" for name in types)
    if "string" in types and not narrow:
        accepts.add("<any string>")
    if "number" in types:
        accepts.add("<integer>")
    accepts.update(map(str, node.get("enum", [node["const"]] if "const" in node else [])))
    for form in (*node.get("anyOf", ()), *node.get("oneOf", ()), *node.get("allOf", ())):
        add_keys(rules, path, form, schema)
    if "if" in node:
        for key, condition in node["if"].get("properties", {}).items():
            for word in words_of(condition, schema):
                add_keys(rules, f"{path}/{key}={word}", node.get("then"), schema)
    properties = node.get("properties", {})
    if len(kinds := words_of(properties.get("kind", {}), schema)) == 1:
        path = f"{path}/kind={kinds[0]}"
        rules.setdefault(path, {"accepts": set()})
    for key, value in properties.items():
        add_keys(rules, f"{path}/{key}", value, schema)
        rules[f"{path}/{key}"]["required"] = key in node.get("required", ())
    add_keys(rules, f"{path}/[]", node.get("items"), schema)
    add_keys(rules, f"{path}/*", node.get("additionalProperties"), schema)
    add_keys(rules, f"{path}/<key>", node.get("propertyNames"), schema)


def resolved(node, schema):
    return schema["$defs"][node["$ref"].rpartition("/")[2]] if "$ref" in node else node


def words_of(node, schema):
    node = resolved(node, schema)
    own = [node["const"]] if "const" in node else node.get("enum", [])
    return own + [word for form in node.get("anyOf", ()) for word in words_of(form, schema)]


def api_names():
    from stress import api

    rules = {}
    for name in api.__all__:
        member = getattr(api, name)
        rules[name] = member_rule(member)
        if inspect.isfunction(member):
            rules |= parameter_rules(name, member)
        elif inspect.isclass(member) and not issubclass(member, Exception):
            rules |= class_rules(name, member)
    return rules


def class_rules(name, cls):
    rules = {}
    abstract = getattr(cls, "__abstractmethods__", ())
    fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
    for key in (*(field.name for field in fields), *getattr(cls, "model_fields", ())):
        rules[f"{name}/{key}"] = {}
    for key in dir(cls):
        # `Result.of` takes a folder object that only epstress can make.
        if key.startswith("_") or f"{name}/{key}" in (*rules, "Result/of"):
            continue
        member = getattr(cls, key)
        rules[f"{name}/{key}"] = member_rule(member) | {"required": key in abstract}
        if inspect.isfunction(member):
            rules |= parameter_rules(f"{name}/{key}", member)
    # A back end makes these, or a test of one does. Results are made by epstress alone.
    if name in ("Batch", "Exchange", "Received", "Setup"):
        rules[f"{name}/()"] = {}
        rules |= parameter_rules(f"{name}/()", cls)
    return rules


def member_rule(member):
    if inspect.isclass(member) and issubclass(member, Exception):
        return {"accepts": ["<raise>"]}
    if callable(member):
        return {"accepts": ["<call>"]}
    return {"default": member} if isinstance(member, str | int) else {}


def parameter_rules(path, function):
    rules = {}
    for position, one in enumerate(inspect.signature(function).parameters.values()):
        if one.kind in (one.VAR_POSITIONAL, one.VAR_KEYWORD):
            rules[f"{path}/{'*' if one.kind is one.VAR_POSITIONAL else '**'}"] = {}
            continue
        rule = {"required": one.default is one.empty, "accepts": []}
        if one.kind is not one.POSITIONAL_ONLY:
            rule["accepts"].append("<by name>")
        if one.kind is not one.KEYWORD_ONLY:
            rule["accepts"].append(f"<at position {position}>")
        if isinstance(one.default, str | int):
            rule["default"] = one.default
        rules[f"{path}/{one.name}"] = rule
    return rules


# What comes back the same every time. Each group yields its cases, as a name and a function.


def listings():
    yield "list", partial(by_name, "list", "name")
    yield "list as text", partial(with_text, "list")
    yield "query --list", partial(by_name, "query --list", "name")
    yield "query --columns", partial(by_name, "query --columns", "table", "column")
    yield "query runs --show", partial(with_json, "query runs --show")
    yield "--version", partial(with_text, "--version")


def by_name(line, *naming):
    """Lists become mappings, in which more entries are no difference."""
    seen = with_json(line)
    for title, entries in seen["json"].items():
        if entries and isinstance(entries, list) and isinstance(entries[0], dict):
            seen["json"][title] = {".".join(one[key] for key in naming): one for one in entries}
    return seen


def checks():
    for path in sorted(Path("inputs").rglob("*.yaml")):
        yield f"check {path}", partial(with_json, f"check {path}")
    for line in (
        "check frozen-rank --set workload.steps=1k --set faults.0.rank=0",
        "check incident-001 --gpu-memory 1GiB",
        "check smoke --set soak.faults.hang=0",
    ):
        yield line, partial(with_json, line)


def defaults():
    """The release's scenario files mean what they meant, with every default filled in."""
    for path in [Path("inputs/minimal.yaml"), *sorted(Path("inputs/scenarios").glob("*.yaml"))]:
        yield f"run {path}", partial(resolve, path)


def resolve(source):
    name = Path(source).stem
    with refusing_address() as address:
        seen = with_json(f"run {source} --address {address} --out replays --run-id {name}")
    if seen["exit"] == 2:
        return seen
    scenario = yaml.safe_load(Path("replays", name, "scenario.yaml").read_text())
    return seen | {"json": {"outcome": seen["json"]["outcome"]}, "scenario": scenario}


def triages():
    for log in sorted(Path("inputs").glob("*.log")):
        yield f"triage {log}", partial(with_json, f"triage {log}")
        yield f"api.triage {log}", partial(api_triage, log)
    for line in ("triage stored/killed/logs", "triage stored/stalled/logs"):
        yield line, partial(with_json, line)
    yield "triage as text", partial(with_text, "triage inputs/timeout.log")
    yield "triage --scenario --out", triage_to_files


def api_triage(log):
    from stress import api

    diagnosis = api.triage(log)
    return {"attributes": plain(diagnosis), "json": diagnosis.to_json()}


def triage_to_files():
    seen = with_json("triage inputs/timeout.log --scenario aimed.yaml --out triaged --run-id one")
    rows = with_json("query 'select kind, rank, first, source from failures' --results triaged")
    return seen | {"table": rows, "check": with_json("check aimed.yaml")["exit"]}


def bad_input():
    for line in (
        "no-such-command",
        "run",
        "run no-such-scenario",
        "run inputs/clean.yaml --no-such-flag",
        "check inputs/clean.yaml --set workload.no_such_key=1",
        "check inputs/clean.yaml --set workload.steps=many",
        "triage no-such.log",
        "report inputs",
        "query 'select no_such_column from runs' --results stored",
        "compare stored/clean no-such-folder",
        "shrink stored/clean",
        "sweep inputs/clean.yaml",
        "soak inputs/campaign.yaml --resume",
    ):
        yield line, partial(with_json, line)
    for name in ("run", "load", "triage"):
        yield f"api.{name}", partial(raises_bad_input, name)


def raises_bad_input(name):
    from stress import api

    try:
        getattr(api, name)("no-such-thing")
    except api.BadInput:
        return {"raised": True}
    return {"raised": False}


def reports():
    for name in stored():
        yield f"report {name}", partial(with_text, f"report stored/{name}")
        yield f"report {name} --json", partial(with_json, f"report stored/{name}")
        yield f"report {name} --html", partial(page, name)
        yield f"report {name} --trace", partial(trace, name)


def page(name):
    seen = with_text(f"report stored/{name} --html {name}.html")
    text = "" if seen["exit"] == 2 else Path(f"{name}.html").read_text()
    return seen | {"whole": text.rstrip().endswith("</html>"), "names_the_run": name in text}


def trace(name):
    seen = with_text(f"report stored/{name} --trace {name}.trace")
    if seen["exit"] == 2:
        return seen
    events = json.loads(Path(f"{name}.trace").read_text())["traceEvents"]
    calls = [one["name"] for one in events if one["name"] in ("dispatch", "experts", "combine")]
    return seen | {"calls": collections.Counter(calls)}


def loads():
    for name in stored():
        yield f"api.load {name}", partial(load, name)


def load(name):
    from stress import api

    try:
        result = api.load(f"stored/{name}")
    except api.BadInput as error:
        return {"exit": 2, "stderr": str(error)}
    rows = {table: result.table(table).num_rows for table in TABLES}
    trials = [attributes(trial) for trial in result.trials()]
    written = json.loads(Path("stored", name, "verdict.json").read_text())
    lost = sorted(written.keys() - result.document.keys())
    return attributes(result) | {"row_counts": rows, "trials": trials, "lost_fields": lost}


def attributes(result):
    return {key: plain(getattr(result, key)) for key in RESULT_ATTRIBUTES} | {"true": bool(result)}


def queries():
    for name in NAMED_QUERIES:
        yield name, partial(with_json, f"query {name} --results stored")
    for table in (*TABLES, "verdicts"):
        counts = f"select folder, count(*) as n from {table} group by all"
        yield f"rows of {table}", partial(with_json, f"query '{counts}' --results stored")
        filled = f"select count(columns(*)) from {table}"
        yield f"values of {table}", partial(with_json, f"query '{filled}' --results stored")
    for table in TABLES:
        everything = f"query 'select * from {table}' --results stored/corrupted"
        yield f"all of {table}", partial(with_json, everything)
    yield "--csv", query_as_csv
    yield "as text", partial(with_text, "query runs --results stored")


def query_as_csv():
    sql = "select run_id, verdict, ranks from runs order by all"
    code, stdout, stderr = epstress(f"query '{sql}' --results stored/sweep --csv")
    return {"exit": code, "lines": list(csv.reader(io.StringIO(stdout))), "stderr": stderr}


def comparisons():
    pairs = [f"stored/{name} stored/{name}" for name in stored()]
    for words in (
        *pairs,
        "stored/clean stored/repeat",
        "stored/repeat stored/repeat-again --threshold 50% --confidence 90%",
        "stored/clean stored/own-backend --ignore backend",
        "stored/repeat stored/failed-repeat --ignore faults --failures-only",
        "stored/repeat stored/clean --floor dispatch_gb_per_s=1000 --ceiling combine_us=1",
        "stored/soak stored/failed-soak",
        "stored/soak stored/stopped-soak",
    ):
        yield f"compare {words}", partial(compare, words)
    yield "compare as text", partial(with_text, "compare stored/clean stored/repeat")


def compare(words):
    base, new, *options = words.split()
    if base == new:
        # This is inconclusive, but only once both sides have been read.
        new = f"copies/{Path(base).name}"
        shutil.copytree(base, new)
    return with_json(" ".join(["compare", base, new, *options]))


def reopenings():
    """Each command that starts from a stored folder, as far as it gets without a cluster."""
    for name in stored():
        yield f"run {name}", partial(resolve, f"stored/{name}")
        shrink = f"shrink stored/{name} --out shrunk --run-id {name}"
        yield f"shrink {name}", partial(unstarted, shrink, "verdict", "looked_for", "before")
    for name in stored():
        if Path("stored", name, "campaign.yaml").exists():
            resume = f"soak stored/{name} --resume --trials 100"
            kept = ("verdict", "trials", "counts", "dispatches", "findings", "coverage", "resumes")
            yield f"soak {name} --resume", partial(unstarted, resume, *kept)


def unstarted(line, *kept):
    with refusing_address() as address:
        seen = with_json(f"{line} --address {address}")
    return seen | {"json": seen["json"] and {key: seen["json"][key] for key in kept}}


# What needs ranks. Each start of Ray takes seconds, so most cases cover two promises at once.


def live(line, folder=None):
    seen = with_json(line, epstress_process)
    if folder and seen["json"]:
        from stress import api

        seen["files"] = dict.fromkeys((path.name for path in Path(folder).iterdir()), True)
        if Path(folder, "verdict.json").exists():
            result = api.load(folder)
            seen["stored_verdict"] = result.verdict
            # What the later trials are is up to the search.
            seen["trial_documents"] = [trial.document for trial in result.trials()[:1]]
    return seen


def live_run():
    line = "run stored/corrupted --out new --run-id again --label image=new"
    yield "run FOLDER", partial(live, line, "new/again")


def live_api():
    yield "api.run with the example's back end", run_the_example


def run_the_example():
    from stress import api

    result = api.run(
        "inputs/clean.yaml",
        {"backend": "gather_backend:Gather", "workload.tokens_per_rank": [8, 0]},
        out=Path("new"),
        address=None,
        run_id="example",
        labels={"image": "new"},
        allow_commands=False,
    )
    tables = {name: result.table(name).schema for name in TABLES}
    columns = {name: {one.name: str(one.type) for one in tables[name]} for name in TABLES}
    return attributes(result) | {"json": result.document, "column_types": columns}


def live_repeat():
    line = "run stored/requests --repeat 2 --out new --run-id repeat"
    yield "run FOLDER --repeat", partial(live, line, "new/repeat")


def live_sweep():
    line = (
        "sweep inputs/clean.yaml --set backend=token_backend:Tokens --repeat 1"
        " --set backend_options.version=one --vary model.num_topk=1,2 --out new --run-id sweep"
    )
    yield "sweep with a user's back end", partial(live, line, "new/sweep")


def live_shrink():
    line = "shrink stored/killed --max-runs 8 --out new --run-id shrink"
    yield "shrink FOLDER", partial(live, line, "new/shrink")


def live_soak():
    yield "soak FOLDER --resume", resume_soak


def resume_soak():
    seen = live("soak stored/failed-soak --resume --trials 5", "stored/failed-soak")
    junit = ElementTree.parse("stored/failed-soak/junit.xml")
    return seen | {"junit_failures": len(junit.findall(".//failure"))}


def live_isolate():
    isolate = "isolate inputs/clean.yaml --slow-factor 1000 --out new --run-id isolate"
    line = f"lab --nodes 2 -- {shlex.quote(sys.executable)} -m stress {isolate}"
    yield "lab and isolate", partial(live, line, "new/isolate")


def live_doctor():
    yield "doctor", doctor


def doctor():
    """What it finds is about this machine, and may be null on another, so only names are held."""
    seen = live("doctor")
    found = seen["json"]
    (node,) = found["nodes"]
    verdict = {0: "pass", 1: "fail", 3: "inconclusive"}.get(seen["exit"])
    return {
        "exit_agrees": found["verdict"] == verdict,
        "types": {key: type(value).__name__ for key, value in found.items()},
        "node": dict.fromkeys(node) | {key: node[key] for key in ("host", "kernel", "cpus")},
        "gpus": dict.fromkeys(node["gpus"]),
        "prerequisites": dict.fromkeys(node["prerequisites"]),
        "interfaces": [dict.fromkeys(one) for one in node["interfaces"]],
        "stderr": seen["stderr"],
    }


def by_function_name(*functions):
    return {function.__name__: function for function in functions}


SURFACE = by_function_name(commands, keys, api_names)
EXACT = by_function_name(
    *(listings, checks, defaults, triages, bad_input),
    *(reports, loads, queries, comparisons, reopenings),
)
LIVE = by_function_name(
    *(live_run, live_api, live_repeat, live_sweep),
    *(live_shrink, live_soak, live_isolate, live_doctor),
)


def attempt(case):
    """A case that raises must not hide the others."""
    try:
        return case()
    except Exception:
        return {"exit": 4, "stderr": traceback.format_exc()}


def main(checkout, group, output):
    import stress

    if not Path(stress.__file__).is_relative_to(checkout):
        sys.exit(f"stress comes from {stress.__file__}, and not from {checkout}.")
    if group in SURFACE:
        seen = SURFACE[group]()
    else:
        seen = {name: attempt(case) for name, case in (EXACT | LIVE)[group]()}
    Path(output).write_text(json.dumps(seen))


if __name__ == "__main__":
    main(*sys.argv[1:])
