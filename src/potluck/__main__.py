"""The entry point."""

import sys


def main() -> None:
    try:
        from potluck.cli.main import app

        app(prog_name="potluck")
    except KeyboardInterrupt:  # before a command has taken charge of Ctrl-C
        sys.exit(130)


if __name__ == "__main__":
    main()
