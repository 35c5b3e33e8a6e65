"""Where Forebay keeps a user's data unless it is told otherwise."""

import os
from pathlib import Path


def default_data_folder() -> Path:
    """Return the same folder wherever the command is run."""
    chosen = Path(os.environ.get("XDG_DATA_HOME", ""))
    return (chosen if chosen.is_absolute() else Path.home() / ".local" / "share") / "forebay"
