"""`python -m thinwire` is the `thinwire` command."""

from thinwire.cli import app

app(prog_name="thinwire")
