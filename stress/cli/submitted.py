"""What `epstress submit` runs on the cluster: one command, whose answer then goes into the log."""

import io
import os
import sys
import tempfile
from pathlib import Path

import click

from stress.cli import main
from stress.launch.jobs.log import Answer, marked


@click.command()
@click.option("--job-id", required=True)
@click.option("--out", help="The command's --out, if that is a relative path.")
@click.option("--out-flag", default="--out", help="What the command calls that option.")
@click.option("--start-empty", is_flag=True, help="No file was uploaded.")
@click.option("--submitted-from", "origin", type=Path, required=True)
@click.option("--start-in", type=Path, help="Among the uploaded files, the submitter's folder.")
@click.argument("words", nargs=-1)
def command(
    job_id: str,
    out: str | None,
    out_flag: str,
    start_empty: bool,
    origin: Path,
    start_in: Path | None,
    words: tuple[str, ...],
) -> None:
    if start_empty:
        # A file that the submitter lacks must not be found in the folder where Ray was started.
        start_in = Path(click.get_current_context().with_resource(tempfile.TemporaryDirectory()))
    if start_in is not None:
        start_in.mkdir(parents=True, exist_ok=True)
        os.chdir(start_in)
    arguments = list(words)
    if out is not None:
        # The job's own folder is Ray's, and is deleted after the job. The submitter's is on the
        # head too if they share a disk.
        folder = (origin if os.access(origin, os.W_OK) else Path.home()) / out
        verb = "go to" if out_flag == "--out" else "are read from"
        click.echo(f"submit: results {verb} {folder}, on the cluster's head", err=True)
        arguments = with_option(arguments, f"{out_flag}={folder}")
    sys.argv[1:] = arguments
    log, kept = sys.stdout, io.BytesIO()
    sys.stdout = stdout = io.TextIOWrapper(kept, "utf-8", "backslashreplace", write_through=True)
    try:
        main()
    except SystemExit as ending:
        if isinstance(ending.code, int):
            stdout.flush()
            sys.stderr.flush()
            answer = Answer(ending.code, kept.getvalue().decode(errors="replace"))
            log.buffer.write(marked(job_id, answer).encode())
            log.flush()
        raise


def with_option(words: list[str], option: str) -> list[str]:
    """It comes after the command's own options, and so overrules them."""
    end = words.index("--") if "--" in words else len(words)
    return [*words[:end], option, *words[end:]]


if __name__ == "__main__":
    command()
