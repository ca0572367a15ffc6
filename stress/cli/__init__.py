"""The `epstress` command. A subcommand's module is imported only when it is called."""

import errno
import importlib
import sys
import traceback
from typing import NoReturn

import click

from stress import __version__
from stress.cli.streams import discard_output, guard_streams
from stress.errors import BadInput, CannotStart, suggest
from stress.kinds import ExitCode

# Each is a module of this package that defines a click command called `command`.
COMMANDS = (
    "run",
    "soak",
    "init",
    "check",
    "list",
    "triage",
    "snapshot",
    "report",
    "sweep",
    "shrink",
    "compare",
    "doctor",
    "isolate",
    "submit",
    "lab",
    "query",
    "schema",
)

_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EFBIG)


class LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            ctx.fail(f"No such command '{cmd_name}'. {suggest(cmd_name, COMMANDS)}")
        command: click.Command = importlib.import_module(f"{__name__}.{cmd_name}").command
        return command


@click.group(cls=LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="epstress")
def group() -> None:
    """Stress expert-parallel communication, and say what broke first and where.

    Exit codes: 0 pass, 1 fail, 2 bad input, 3 inconclusive, 4 a bug in epstress.
    """


def main() -> NoReturn:
    """Run a subcommand. Its return value, if any, is the exit code."""
    guard_streams()
    sys.exit(int(_exit_code()))


def _exit_code() -> int:
    try:
        return int(group.main(prog_name="epstress", standalone_mode=False) or ExitCode.PASS)
    except click.ClickException as error:
        error.show()
        return ExitCode.BAD_INPUT
    except BadInput as error:
        click.echo(f"error: {_without_controls(str(error))}", err=True)
        return ExitCode.BAD_INPUT
    except CannotStart as error:
        click.echo(f"cannot start: {error}", err=True)
        return ExitCode.INCONCLUSIVE
    except (click.Abort, KeyboardInterrupt):
        click.echo("interrupted", err=True)
        return ExitCode.INCONCLUSIVE
    except Exception as error:
        if isinstance(error, OSError) and error.errno in _DISK_ERRORS:
            return _cannot_write(error)
        traceback.print_exc()
        click.echo("This is a bug in epstress. Please report it with the lines above.", err=True)
        return ExitCode.BUG


def _without_controls(message: str) -> str:
    """A message may quote the name of a file or a folder, which may hold terminal escapes."""
    from stress.scenario.document import printable

    return "\n".join(map(printable, message.split("\n")))


def _cannot_write(error: OSError) -> int:
    click.echo(
        f"error: {error.filename or 'the output'} cannot be written: {error.strerror}", err=True
    )
    try:
        sys.stdout.flush()
    except OSError:
        # Python would try once more as it ends, and exit with a code of its own.
        discard_output(sys.stdout.fileno())
    return ExitCode.BAD_INPUT
