import re
import subprocess
import sys
from pathlib import Path

DEMO = Path(__file__).parents[3] / "examples" / "demo.py"


def demo(directory, *arguments):
    return subprocess.run([sys.executable, DEMO, *arguments], cwd=directory, capture_output=True, text=True)


def test_the_demo_restores_the_real_models_blocks_in_a_new_process_and_catches_a_flipped_bit(tmp_path):
    run = demo(tmp_path, "--tokens", "200")
    assert run.returncode == 0, run.stdout + run.stderr
    assert len(set(re.findall(r"Process (\d+)", run.stdout))) == 2
    assert "192 tokens were restored" in run.stdout
    assert re.search(r"1 corrupt block was caught: the 1\d\d tokens", run.stdout)
    texts = re.findall(r"first token after .* s: (.*)", run.stdout)
    assert texts == texts[:1] * 4
    assert "Day" in texts[0]
    assert not list(tmp_path.iterdir())
