"""`gangline serve`. Its options belong to the coordinator, which also runs without this package."""

import typer

# Everything on the command line, `--help` included, is passed on as it is.
PASS_THROUGH = {"allow_extra_args": True, "ignore_unknown_options": True, "help_option_names": []}


def serve(context: typer.Context) -> None:
    """Run a coordinator."""
    from gangline_coord.__main__ import main

    main(context.args, prog="gangline serve")
