"""The `fedglad` command: its subcommands, and the one place where errors become exit statuses."""

import pkgutil
from typing import Any

import click

from fedglad.core.errors import InputError, RunError
from fedglad_kernels.selection import KernelError

COMMANDS = (
    "audit",
    "contribute",
    "distill",
    "evaluate",
    "export",
    "generator",
    "partition",
    "report",
    "sample",
    "silo",
    "sweep",
    "train",
)


class _BadInput(click.ClickException):
    exit_code = 2


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return pkgutil.resolve_name(f"fedglad.cli.{cmd_name}:{cmd_name}") if cmd_name in COMMANDS else None

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except RunError as error:
            raise click.ClickException(str(error)) from error
        except (InputError, KernelError) as error:
            raise _BadInput(str(error)) from error
        except BrokenPipeError:
            raise
        except OSError as error:
            place = f" ({error.filename})" if error.filename else ""
            raise _BadInput(
                f"{error.strerror or error}{place}. Check the path and the free space."
            ) from error


@click.group(
    cls=_Commands,
    context_settings={
        "help_option_names": ["-h", "--help"],
        "max_content_width": 110,
        "token_normalize_func": lambda token: token.replace("_", "-"),  # GLaD spells flags with underscores
    },
)
@click.version_option(package_name="fedglad")
def main() -> None:
    """Federated dataset distillation: a few synthetic images that stand in for several sites' data.

    To try it: fedglad distill --preset tiny
    """
