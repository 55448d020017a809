"""The `vllm` command."""

import sys

from vllm.version import __version__
from vllm_rocm.entrypoints.cli import main as cli


def main() -> int:
    return cli.main(version=__version__)


if __name__ == "__main__":
    sys.exit(main())
