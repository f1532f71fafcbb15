"""The package's own copies of the programs."""

import os
import signal
import sys
from pathlib import Path

PROGRAMS = Path(__file__).parent / "bin"


def main() -> None:
    """Becomes the program after which this script is named."""
    program = PROGRAMS / Path(sys.argv[0]).name
    # As with torchrun, "python3" is then this environment's, even if it is not activated.
    os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    os.execv(program, [str(program), *sys.argv[1:]])
