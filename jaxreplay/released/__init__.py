"""Everything that serves earlier releases: their checkpoints, their pickles and their import paths."""

from jaxreplay.checkpoint import loading
from jaxreplay.released import format_1, pickles


def install() -> None:
    """Importing jaxreplay calls this, so that no other folder has to import this one."""
    loading.EARLIER_FORMATS[1] = format_1.load_opened
    pickles.install()
