"""``python -m dmlx`` is the ``dmlx`` command."""

from dmlx.cli.main import app

if __name__ == "__main__":
    app(prog_name="dmlx")
