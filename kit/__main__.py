"""The `kit` command."""

import sys

from ._model.errors import missing_extra


def main() -> None:
    try:
        from ._cli.app import run
    except ModuleNotFoundError as error:
        if (module := (error.name or "").partition(".")[0]) not in ("rich", "typer"):
            raise
        sys.exit(f"kit: {missing_extra('the command', module, 'cli')}")
    sys.exit(run(sys.argv[1:]))


if __name__ == "__main__":
    main()
