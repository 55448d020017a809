"""vLLM's older way to start the server."""

import sys

from vllm_rocm.entrypoints.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["serve", *sys.argv[1:]]))
