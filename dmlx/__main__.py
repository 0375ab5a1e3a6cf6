"""The ``dmlx`` command, which is also ``python -m dmlx``."""

from dmlx import garbage
from dmlx.cli.signals import exit_on_signals


def main() -> None:
    exit_on_signals()  # before the slow imports, so that Ctrl-C during them prints no traceback
    garbage.claim_process()
    with garbage.lasting_imports():
        from dmlx.cli.main import app

    app(prog_name="dmlx")


if __name__ == "__main__":
    main()
