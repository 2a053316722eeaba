"""The manual is true: its Python examples run, its commands parse and its links lead somewhere.

The Python blocks of a page run in order, as one program, in an empty directory. `<!-- needs: NAME, ... -->` on the
line before a block leaves it out where one of those is absent. A program must run to its last line.
"""

import importlib.util
import multiprocessing
import os
import re
import runpy
import shlex
import textwrap
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from blockmgr.cli.main import COMMANDS, parse
from blockmgr.transfer.capabilities import probe

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(
    r"^(?: *<!-- needs: (?P<needs>.*) -->\n+)?(?P<fence> *```)(?P<language>\w*)\n(?P<code>(?s:.*?))^(?P=fence)$", re.M
)
LOOPBACK = {"UCX_NET_DEVICES": "lo", "GLOO_SOCKET_IFNAME": "lo", "VLLM_HOST_IP": "127.0.0.1"}
NO_TELEMETRY = {"DO_NOT_TRACK": "1", "VLLM_NO_USAGE_STATS": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
TIMEOUT = 240
PYTHON_FENCE = re.compile(r"^ *(?:```+|~~~+) *py", re.M | re.I)
WITH_PYTHON = [page for page in PAGES if PYTHON_FENCE.search(page.read_text(encoding="utf-8"))]


def name_of(page):
    return str(page.relative_to(ROOT))


def is_here(need):
    if need == "cuda":
        return probe(trials=False).why_not("cuda:0") is None
    if need == "torchrun":
        return "TORCHELASTIC_RUN_ID" in os.environ
    assert need in ("vllm", "sglang"), f"unknown need {need!r}"
    return importlib.util.find_spec(need) is not None


def program(text):
    """The page's runnable Python, with each line on the line that it has in the page."""
    source = ""
    for block in BLOCK.finditer(text):
        if block["language"] == "python":
            code = textwrap.dedent(block["code"])
            compile(code, "an example", "exec")
            if all(map(is_here, (block["needs"] or "").replace(",", " ").split())):
                source += "\n" * (text.count("\n", 0, block.start("code")) - source.count("\n")) + code
    return source


def run_as_main(script):
    os.chdir(script.parent / "cwd")
    os.environ.update(LOOPBACK | NO_TELEMETRY)
    output = os.open(script.parent / "output", os.O_WRONLY | os.O_CREAT)
    os.dup2(output, 1)
    os.dup2(output, 2)
    runpy.run_path(str(script), run_name="__main__")
    (script.parent / "finished").touch()


def run(source, script):
    """Whether the program ran to its end and exited cleanly, in a process of its own, and its output."""
    script.write_text(source, encoding="utf-8")
    (script.parent / "cwd").mkdir()
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch"])
    child = context.Process(target=run_as_main, args=(script,))
    child.start()
    child.join(TIMEOUT)
    code = child.exitcode
    if code is None:
        for process in (*psutil.Process(child.pid).children(recursive=True), child):
            with suppress(psutil.NoSuchProcess):
                process.kill()
    return code == 0 and (script.parent / "finished").exists(), (script.parent / "output").read_text(
        encoding="utf-8", errors="replace"
    )


@pytest.mark.parametrize("page", WITH_PYTHON, ids=name_of)
def test_the_examples_run(page, tmp_path):
    text = page.read_text(encoding="utf-8")
    found = [block for block in BLOCK.finditer(text) if block["language"] == "python"]
    assert len(found) == len(PYTHON_FENCE.findall(text)), "a Python block is not fenced as ```python ... ```"
    if not (source := program(text)):
        assert all(block["needs"] for block in found), "the page's examples are empty"
        pytest.skip(f"every example needs {' or '.join(sorted({block['needs'] for block in found}))}")
    finished, output = run(source, tmp_path / f"{page.stem}_md.py")
    assert finished, output[-4000:]


def test_the_main_pages_have_examples_that_run_anywhere():
    for name in ("README.md", "docs/cache.md", "docs/refit.md", "docs/transfers.md", "docs/transformers.md"):
        blocks = BLOCK.finditer((ROOT / name).read_text(encoding="utf-8"))
        assert ROOT / name in WITH_PYTHON
        assert any(block["language"] == "python" and not block["needs"] for block in blocks), name


def test_a_wrong_example_fails_at_its_line_of_the_page(tmp_path):
    block = "```python\n{}\n```\n".format
    text = "# A page\n" + block("x = 1") + "<!-- needs: torchrun -->\n" + block("x = 2") + block("assert x == 2")
    finished, output = run(program(text), tmp_path / "page_md.py")
    assert not finished
    assert 'page_md.py", line 10' in output


def test_an_example_that_leaves_early_fails(tmp_path):
    assert not run("raise SystemExit(0)", tmp_path / "page_md.py")[0]


def commands(text):
    """The words of each `blockmgr` command in the page's blocks and in its prose."""
    shell = "".join(
        block["code"] for block in BLOCK.finditer(text) if block["language"] in ("", "sh", "bash", "console")
    )
    start = r"(?:^|[|&;]) *(?:\$ )?(?:\w+=\S* )*(?:\S*/|python3? -m )?blockmgr +([^\s|>&;#][^|>&;#\n]*)"
    whole = [shlex.split(command) for command in re.findall(start, shell.replace("\\\n", " "), re.M)]
    # Prose, and a synopsis with [optional] parts, need not give all the arguments.
    named = [[name, "--help"] for name in re.findall(r"`blockmgr ([a-z][\w-]*)", BLOCK.sub("", text))]
    return [[words[0], "--help"] if "[" in "".join(words) else words for words in whole] + named


def parses(words):
    try:
        return bool(parse(words).run)
    except SystemExit as leaving:
        return leaving.code == 0


def test_the_commands_parse():
    found = [(name_of(page), words) for page in PAGES for words in commands(page.read_text(encoding="utf-8"))]
    assert {words[0] for _, words in found} >= set(COMMANDS), "a command is not in the manual"
    assert [(page, words) for page, words in found if not parses(words)] == []


@pytest.mark.parametrize(
    "text",
    [
        "```sh\nblockmgr simulat trace\n```",
        "```sh\n$ blockmgr porbe [--json]\n```",
        "```sh\ncat trace | python -m blockmgr simulate - --capcity 4\n```",
        "Run `blockmgr inpsect`.",
    ],
)
def test_a_misspelt_command_fails(text):
    assert [parses(words) for words in commands(text)] == [False]


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_the_links_lead_somewhere(page):
    prose = re.sub(r"`[^`\n]*`", "", BLOCK.sub("", page.read_text(encoding="utf-8")))
    for target, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor and path.suffix == ".md":
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
