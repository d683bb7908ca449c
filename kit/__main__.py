"""The `kit` command."""

import sys


def main() -> None:
    try:
        from ._cli.app import run
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] not in ("rich", "typer"):
            raise
        sys.exit("""kit: the command needs the cli extra, durable-kit[cli]. In kit's folder: pip install ".[cli]\"""")
    sys.exit(run(sys.argv[1:]))


if __name__ == "__main__":
    main()
