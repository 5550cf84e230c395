"""Everything that serves earlier releases: their checkpoints, their pickles and their import paths."""

from jaxreplay.checkpoint import loading
from jaxreplay.released import format_1, pickles


def install() -> None:
    """Importing jaxreplay calls this. No other folder needs to know of earlier releases."""
    loading.EARLIER_FORMATS[1] = format_1.load_opened
    pickles.install()
