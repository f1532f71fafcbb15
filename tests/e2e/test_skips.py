"""The guard against tests that quietly stop running."""

import subprocess
import sys
from pathlib import Path


def test_only_an_unexpected_skip_fails(tmp_path):
    (tmp_path / "test_two.py").write_text(
        "import pytest\n"
        "def test_expected(): pytest.skip('this processor lacks NEON')\n"
        "def test_unexpected(): pytest.skip('chromium is not installed')\n"
    )
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-p", "skips", "--strict-skips"],
        cwd=tmp_path,
        env={"PYTHONPATH": str(Path(__file__).parent)},
        capture_output=True,
        text=True,
    )
    assert "1 failed, 1 skipped" in done.stdout
    assert "skipped unexpectedly: chromium is not installed" in done.stdout
