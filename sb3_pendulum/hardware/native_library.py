"""Compiling C for this PC, and loading it."""

import ctypes
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

#: Without fused multiplications, the results are the same on every processor.
_COMPILER_COMMAND = (sys.executable, "-m", "ziglang", "cc", "-O2", "-g0", "-ffp-contract=off", "-shared", "-fPIC")


def compile_library(sources: Mapping[str, str]) -> ctypes.CDLL:
    """Compile the `.c` files among `sources`, which has the text of each file by name."""
    # Windows cannot delete a library that is loaded.
    with TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        for name, text in sources.items():
            Path(directory, name).write_text(text, encoding="utf-8")
        path = Path(directory, "library.dll" if sys.platform == "win32" else "library.so")
        command = [*_COMPILER_COMMAND, *(name for name in sources if name.endswith(".c")), "-o", path.name]
        process = subprocess.run(command, cwd=directory, capture_output=True, text=True, check=False)
        if process.returncode:
            raise RuntimeError(f"the C compiler exited with {process.returncode}: {process.stderr}")
        return ctypes.CDLL(str(path))
