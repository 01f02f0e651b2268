"""Starts the moe4 command, which is compiled and lies in this package."""

import os
import sys
from pathlib import Path

from moe4 import _native


def main() -> None:
    os.execv(Path(_native.__file__).with_name("bin") / "moe4", ["moe4", *sys.argv[1:]])


if __name__ == "__main__":
    main()
