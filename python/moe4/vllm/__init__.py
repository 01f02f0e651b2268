"""The vLLM plugin. vLLM calls `register` in each of its processes, through an entry point."""

import os
from functools import partial

from moe4._hosting import is_forced, stand_aside

VERSIONS = (0, 32), (0, 36)


def register() -> None:
    import vllm
    from vllm.logger import init_logger

    # Only loggers under vLLM's name reach its log, and this early only their warnings do.
    log = init_logger("vllm.moe4")
    oldest, newest = VERSIONS
    if not oldest <= vllm.__version_tuple__[:2] <= newest and not is_forced():
        known = " to ".join(f"{major}.{minor}" for major, minor in VERSIONS)
        return stand_aside(f"it knows vLLM {known}, but this is {vllm.__version__}", log.warning)
    try:
        from moe4.vllm._selection import install

        install(log.info)
    except (ImportError, AttributeError) as error:
        return stand_aside(f"it does not fit vLLM {vllm.__version__}: {error}", log.warning)
    # vLLM keys compiled models by this table, and its own kernels pad tokens where ours do not.
    for name in ("MOE4_ENABLE", "MOE4_ACTIVATIONS"):
        vllm.envs.environment_variables[name] = partial(os.getenv, name)
    return None
