"""Lets a test slow a script down with the file PACE, and stop it by writing to that file."""

import os
import time
from contextlib import suppress
from pathlib import Path


def keep_pace():
    path = Path(os.environ.get("PACE", "none"))
    with suppress(FileNotFoundError):
        while path.read_text():
            time.sleep(0.01)
        time.sleep(0.3)
