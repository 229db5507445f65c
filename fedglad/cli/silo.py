"""`fedglad silo`."""

import shlex
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from fedglad.cli.console import Console
from fedglad.cli.options import GroupedCommand, command_flags
from fedglad.config.silo import SiloSettings

if TYPE_CHECKING:
    from fedglad.silos.silo import Silo


class _GroupedGroup(GroupedCommand, click.Group):
    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        super().format_options(ctx, formatter)
        self.format_commands(ctx, formatter)


@click.group(
    cls=_GroupedGroup,
    invoke_without_command=True,
    subcommand_metavar="[keys ...]",
    short_help="Join others' runs as one site, whose images stay here.",
)
@command_flags(SiloSettings, plugins=True)
def silo(config: Path | None, plugins: tuple[str, ...], **flags: Any) -> None:
    """Join runs of `fedglad distill --engine flower` as one client, until stopped.

    The site computes on its own images and sends only the results. It connects out to the server,
    opens no port to others, and runs only its own fedglad.
    """
    from fedglad.silos.processes import require_flower

    settings = SiloSettings.load(flags, config=config)
    require_flower()
    if click.get_current_context().invoked_subcommand is None:
        from fedglad.silos.node import serve

        with Console() as console, suppress(KeyboardInterrupt):
            serve(settings, console, plugins, lambda site: click.echo(_introduction(site)))


@silo.command(short_help="Make the certificates and keys for a server and its sites.")
@click.argument("names", nargs=-1, required=True)
@click.option("--address", required=True, metavar="HOST:PORT", help="Where the sites will reach the server.")
@click.option(
    "--out",
    type=click.Path(path_type=Path),
    default="keys",
    show_default=True,
    metavar="DIR",
    help="A new folder for them.",
)
def keys(names: tuple[str, ...], address: str, out: Path) -> None:
    """Make the certificates and keys for a server, and for the sites with these NAMES."""
    from fedglad.silos.keys import SERVER, Address, make_keys

    make_keys(out, Address.parse(address), names)
    click.echo(
        f"Wrote a folder for the server and for each site in {out}. Send each its own, and keep no copy.\n\n"
        f"Server  fedglad distill --engine flower --keys {shlex.quote(str(out / SERVER))} --data-path TEST\n"
        f"A site  fedglad silo --keys {shlex.quote(str(out / names[0]))} --data-path DATA"
    )


def _introduction(site: "Silo") -> str:
    settings, data = site.settings, site.dataset
    privacy = "--no-privacy: the server decides, and what it gets can reveal examples"
    if settings.epsilon is not None:
        spent = site.state.ledger.epsilon(settings.delta)
        privacy = f"ceiling ε = {settings.epsilon:g} at δ = {settings.delta:g}; runs so far: ε = {spent:.3g}"
    return (
        f"Privacy    {privacy}\n"
        f"Data       {len(data.train):,} images, {len(data.classes)} classes. {data.preprocessing}\n"
        f"State      {site.state.folder}"
    )
