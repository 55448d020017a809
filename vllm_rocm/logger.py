"""The package's one logger."""

import functools
import logging

logger = logging.getLogger("vllm_rocm")


def configure(level: str) -> None:
    """Log to standard error, unless the application has set up logging itself."""
    logger.setLevel(level)
    if not logger.hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(levelname)s %(asctime)s %(message)s", "%H:%M:%S"))
        logger.addHandler(handler)


@functools.cache
def warn_once(message: str) -> None:
    logger.warning("%s", message)
