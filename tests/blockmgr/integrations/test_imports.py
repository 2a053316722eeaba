import socket
import subprocess
import sys

import pytest

from blockmgr import ConfigError, RefitError
from blockmgr.integrations.vllm import refit


def test_no_engine_is_imported_until_it_is_used():
    modules = ", ".join(f"blockmgr.integrations.{name}" for name in ("vllm", "sglang", "transformers"))
    program = f"import sys, {modules}; assert not {{'vllm', 'sglang', 'transformers'}} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_trainer_without_vllm_is_told_when_it_cannot_reach_the_server(tmp_path):
    with pytest.raises(ConfigError, match="give its URL"):
        refit("127.0.0.1:8000", tmp_path, model="policy")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(RefitError, match="did not answer /init_weight_transfer_engine"):
            refit(f"http://127.0.0.1:{deaf.getsockname()[1]}", tmp_path, model="policy")
