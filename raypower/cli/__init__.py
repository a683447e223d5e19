"""The `raypower` command. Each subcommand imports what is slow only when it runs."""

import click

import raypower
from raypower.cli.demo import demo
from raypower.cli.status import status


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(raypower.__version__, prog_name="raypower")
def main() -> None:
    """Per-GPU power caps for Ray Train."""


main.add_command(demo)
main.add_command(status)
