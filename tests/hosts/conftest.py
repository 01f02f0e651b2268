import os
import sys
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).parents[1] / "torch"))
# The hosts stay on loopback, and report to nobody.
os.environ.update(
    GLOO_SOCKET_IFNAME="lo",
    HF_HUB_OFFLINE="1",
    NCCL_SOCKET_IFNAME="lo",
    SGLANG_HOST_IP="127.0.0.1",
    VLLM_HOST_IP="127.0.0.1",
    VLLM_NO_USAGE_STATS="1",
)


@pytest.fixture(autouse=True)
def _default_settings(monkeypatch):
    monkeypatch.delenv("MOE4_ENABLE", raising=False)
    monkeypatch.delenv("MOE4_ACTIVATIONS", raising=False)
