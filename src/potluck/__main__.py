"""The entry point."""

import io
import os
import sys


def main() -> None:
    # A file or a pipe gets UTF-8, as Windows' code pages would lose characters. A terminal gets what it can show.
    if isinstance(sys.stdout, io.TextIOWrapper):
        keeps = sys.stdout.isatty() or os.environ.get("PYTHONIOENCODING")
        sys.stdout.reconfigure(encoding=sys.stdout.encoding if keeps else "utf-8", errors="replace")
    try:
        if sys.argv[1:] == ["doctor"]:  # without the other commands, whose imports may be what is broken
            from potluck.cli.doctor import doctor

            return doctor()
        from potluck.cli.main import app

        app(prog_name="potluck")
    except KeyboardInterrupt:  # before a command has taken charge of Ctrl-C
        sys.exit(130)


if __name__ == "__main__":
    main()
