"""Joins a Ray cluster, or starts one that talks to nothing outside this machine."""

import atexit
import secrets
import shutil
import tempfile
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from vllm_rocm import envs
from vllm_rocm.envs import Env
from vllm_rocm.logger import logger
from vllm_rocm.platforms import detect


def connect() -> None:
    """Like `ray.init()`, it joins the cluster at RAY_ADDRESS or the one of `ray start`, if any."""
    if find_spec("ray") is None:
        raise ValueError("This needs Ray: pip install 'ray[data]>=2.61,<2.64'")
    detect.show_gpus_to_ray()
    import ray
    from ray._private.services import canonicalize_bootstrap_address

    if ray.is_initialized():
        return
    if envs.read().ray_address not in (None, "local") or canonicalize_bootstrap_address(None):
        ray.init()
    else:
        _start(envs.read())


@cache  # a process keeps the first token that it reads
def _private_home() -> Path:
    """Even with its statistics off, Ray asks the clouds' metadata addresses where it is, unless
    its home holds this file. Its workers get the real home back, with the user's caches in it.
    """
    home = Path(tempfile.mkdtemp(prefix="ray-"))
    atexit.register(shutil.rmtree, home, ignore_errors=True)
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    (home / "auth_token").write_text(secrets.token_hex(32))
    return home


def _start(env: Env) -> None:
    import ray
    from ray._private import ray_constants

    gpus, home, real_home = detect.gpu_count(env), _private_home(), str(Path.home())
    changes = {
        "HOME": str(home),
        "RAY_AUTH_TOKEN_PATH": str(home / "auth_token"),
        "RAY_worker_niceness": "0",  # at its 15, anything else on the host would stall an engine
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "AUTOSCALER_METRIC_PORT": "0",  # its only fixed port
    }
    envs.change({"RAY_USAGE_STATS_ENABLED": "0"})  # for good: Ray Data reads it in this process
    ray_constants.ENABLE_RAY_CLUSTER = False  # it read that variable when it was imported
    logger.info("No Ray cluster is running, so one starts on this machine, with %d GPUs", gpus)
    with envs.changed(changes):
        ray.init(
            "local",
            num_gpus=gpus,
            include_dashboard=False,
            runtime_env={"env_vars": {"HOME": real_home}},
            _node_ip_address="127.0.0.1",
        )


def gpus_for(ranks: int, env: Env) -> int:
    """To ask of the cluster, which must have that many. 0 if it has only CPUs."""
    import ray

    total = int(ray.cluster_resources().get("GPU", 0))
    if env.target_device == "cpu" or not (total or env.target_device):
        return 0
    if total < ranks:
        raise ValueError(
            f"This needs {ranks} GPUs, but the Ray cluster has {total}. Ray counts AMD GPUs only "
            "if amdsmi is installed, so give `ray start` --num-gpus."
        )
    return ranks
