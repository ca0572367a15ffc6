"""`epstress submit`."""

import contextlib
import secrets
import shlex
import tempfile
import time
from pathlib import Path
from typing import TYPE_CHECKING

import click

from stress.cli import group
from stress.cli.destination import FILE
from stress.cli.output import json_option, print_json
from stress.cli.submitted import with_option
from stress.errors import BadInput, CannotStart
from stress.kinds import ExitCode, Outcome, Verdict
from stress.runner.interrupt import Interrupt, Interrupted

if TYPE_CHECKING:
    from stress.launch.jobs.files import Upload
    from stress.launch.jobs.follow import NoVerdict
    from stress.launch.jobs.log import Answer

# Beside those that use the cluster, the commands that read what a job left on it.
_READERS = ("check", "list", "report", "compare", "query")
_MAX_NAMED = 5


@click.command("submit", context_settings={"allow_interspersed_args": False})
@click.argument("words", metavar="-- COMMAND...", nargs=-1, required=True)
@click.option(
    "--address",
    metavar="URL",
    help="Ray's Jobs API, such as http://HEAD:8265. Default: RAY_API_SERVER_ADDRESS.",
)
@click.option(
    "--working-dir",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="Upload this whole folder, such as a checkout, and run in the copy. "
    "Default: upload only the files that COMMAND names.",
)
@click.option(
    "--reconnect",
    "patience_s",
    type=click.IntRange(1),
    default=600,
    show_default=True,
    metavar="SECONDS",
    help="How long the cluster may be out of reach while the job runs.",
)
@json_option
def command(
    words: tuple[str, ...],
    address: str | None,
    working_dir: Path | None,
    patience_s: int,
    as_json: bool,
) -> int:
    """Run a command as a Ray job, follow its log, and exit with its verdict's code.

    COMMAND is what would follow `epstress`, as in `epstress submit -- soak pre-release --out URI`.
    A job that is stopped, killed or lost is inconclusive. Ctrl-C stops the job.
    """
    with Interrupt() as interrupt, tempfile.TemporaryDirectory() as scratch:
        from stress.launch.jobs.client import JobClient, jobs_address
        from stress.launch.jobs.files import Upload
        from stress.launch.jobs.follow import Follower, NoVerdict, start

        job_id = f"epstress-{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(3)}"
        inner = _parsed(list(words), as_json)
        as_json = as_json or inner.params.get("as_json", False)
        address = jobs_address(address)
        arguments, start_in = with_option(list(words), "--json") if as_json else list(words), None
        if working_dir is None:
            upload = Upload(Path.cwd(), Path(scratch))
            arguments = _gather_files(arguments, inner, upload)
            if upload.files:
                working_dir, start_in = upload.folder, upload.start_in
        entrypoint = _entrypoint(job_id, arguments, inner, start_in, working_dir is None)
        ending: Answer | NoVerdict
        try:
            client = JobClient(address, job_id, interrupt.check)
            interrupt.check()
            # From here on the job may exist, so an interruption goes on to stop it.
            with contextlib.suppress(Interrupted):
                start(client, entrypoint, working_dir, interrupt.check)
                _say(f"submit: the job is {job_id}")
            ending = Follower(client, patience_s, lambda: bool(interrupt.reason), _say).follow()
        except CannotStart as error:
            ending = NoVerdict(Outcome.NOT_STARTED, str(error))
        except Interrupted:
            ending = NoVerdict(Outcome.NOT_STARTED, str(interrupt.reason))
        return _conclude(ending, job_id, as_json)


def _parsed(words: list[str], as_json: bool) -> click.Context:
    """A mistake in the command is found here, before a cluster is asked for anything."""
    name, root = words[0], click.get_current_context().find_root()
    if name in ("epstress", "python", "python3"):
        raise BadInput("COMMAND is only what follows `epstress`: epstress submit -- run SCENARIO")
    subcommand = group.get_command(root, name)
    assert subcommand is not None
    parameters = {parameter.name: parameter for parameter in subcommand.params}
    if name == "submit" or not ("address" in parameters or name in _READERS):
        raise BadInput(f"{name} has no use for a job: run it without `submit`")
    if as_json and "as_json" not in parameters:
        raise BadInput(f"{name} has no --json")
    context = subcommand.make_context(name, words[1:], parent=root)
    for key, value in context.params.items():
        is_written = parameters[key].type is FILE or parameters[key].metavar == "FILE"
        is_resumed = (
            key == "source" and context.params.get("resume") and not context.params["run_id"]
        )
        if (is_written or is_resumed) and value and _is_relative(value):
            raise BadInput(
                f"{value}: the job would write to its own copy of this, which Ray then deletes. "
                "Give an absolute path on the cluster's head."
            )
    return context


def _gather_files(words: list[str], inner: click.Context, upload: "Upload") -> list[str]:
    """Returns the words as the job needs them."""
    renamed = {}
    for parameter in inner.command.params:
        value = inner.params.get(parameter.name or "")
        for word in value if isinstance(value, tuple) else [value]:
            if {"--set", "--vary"} & set(parameter.opts):
                upload.add_setting(str(word))
            elif word and (isinstance(parameter, click.Argument) or parameter.name == "baseline"):
                renamed[word] = upload.add_argument(word)
    if upload.files:
        names = ", ".join(file.name for file in upload.files[:_MAX_NAMED])
        more = len(upload.files) - _MAX_NAMED
        _say(f"submit: uploading {names}" + (f" and {more} more" if more > 0 else ""))
    return [renamed.get(word, word) for word in words]


def _entrypoint(
    job_id: str, words: list[str], inner: click.Context, start_in: Path | None, has_no_files: bool
) -> str:
    options = [f"--job-id={job_id}", f"--submitted-from={Path.cwd()}"]
    for parameter in inner.command.params:
        value = inner.params.get(parameter.name or "")
        for flag in {"--out", "--results"} & set(parameter.opts):
            if value is not None and _is_relative(value):
                options += [f"--out={value}", f"--out-flag={flag}"]
    if has_no_files:
        options.append("--start-empty")
    if start_in is not None:
        options.append(f"--start-in={start_in}")
    # Ray gives this to a shell, and its signals must reach Python.
    return shlex.join(["exec", "python3", "-m", "stress.cli.submitted", *options, "--", *words])


def _is_relative(location: str) -> bool:
    return "://" not in location and not location.startswith(("/", "~"))


def _conclude(ending: "Answer | NoVerdict", job_id: str, as_json: bool) -> int:
    from stress.launch.jobs.follow import NoVerdict

    if not isinstance(ending, NoVerdict):
        if ending.stdout or ending.exit_code != ExitCode.INCONCLUSIVE:
            click.echo(ending.stdout, nl=False)
            return ending.exit_code
        ending = NoVerdict(Outcome.NOT_STARTED, "the command gave no result, as the log says")
    click.echo(f"INCONCLUSIVE  {job_id}: {ending.reason}", err=as_json)
    if as_json:
        verdict = {"verdict": Verdict.INCONCLUSIVE, "outcome": ending.outcome}
        print_json({**verdict, "reason": ending.reason, "job_id": job_id})
    return ExitCode.INCONCLUSIVE


def _say(line: str) -> None:
    click.echo(line, err=True)
