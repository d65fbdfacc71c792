"""Runs the Python examples of the README and the docs. docs/development.md says how a page steers that."""

import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from huggingface_hub.errors import LocalEntryNotFoundError
from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
DIRECTIVE = re.compile(r"<!-- example: (?:(gpu) |(skip), \S.*|(setup)\n(.*))-->\s*", re.DOTALL)
TORCHRUN = re.compile(r"# torchrun (.*) (\S+\.py)\n")


class Example(NamedTuple):
    code: str
    line: int  # how many of the page's lines come before the code
    needs_gpu: bool = False


def examples_in(text):
    examples = []
    directive = None
    for token in MarkdownIt().parse(text):
        if token.type == "fence" and token.info == "python" and directive != "skip":
            examples.append(Example(token.content, token.map[0] + 1, needs_gpu=directive == "gpu"))
        directive = None
        if token.type == "html_block" and token.content.startswith("<!-- example"):
            match = DIRECTIVE.fullmatch(token.content)
            assert match, f"line {token.map[0] + 1} must say gpu, setup, or skip with a reason"
            directive = match[1] or match[2] or match[3]
            if directive == "setup":
                examples.append(Example(match[4], token.map[0] + 1))
    return examples


def cases():
    for page in PAGES:
        examples = examples_in(page.read_text(encoding="utf-8"))
        on_cpu = [example for example in examples if not example.needs_gpu]
        if on_cpu:
            yield pytest.param(page, on_cpu, id=page.name)
        if on_cpu != examples:
            yield pytest.param(page, examples, id=f"{page.name}-cuda", marks=pytest.mark.gpu)


def run(example, page, names):
    if launch := TORCHRUN.match(example.code):
        Path(launch[2]).write_text(example.code, encoding="utf-8")
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        subprocess.run([*torchrun, *launch[1].split(), launch[2]], check=True, timeout=600)
    else:
        exec(compile("\n" * example.line + example.code, page, "exec"), names)


def hub_is_out_of_reach(error):
    return error is not None and (
        isinstance(error, LocalEntryNotFoundError) or hub_is_out_of_reach(error.__cause__)
    )


@pytest.mark.parametrize(("page", "examples"), list(cases()))
@pytest.mark.slow
def test_a_page_s_examples_run_in_order(page, examples, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    shutil.copy(ROOT / "LICENSE", tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=":")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    names = {"__name__": "__main__"}
    torch.manual_seed(0)
    try:
        with torch.enable_grad():  # puts the mode back, should a page set it
            for example in examples:
                run(example, page, names)
    except OSError as error:
        if hub_is_out_of_reach(error):
            pytest.skip("needs a model from the hub, which is out of reach")
        raise


def test_a_directive_steers_only_the_block_that_follows_it():
    def block(code):
        return f"```python\n{code}\n```\n"

    page = (
        f"<!-- example: setup\na\n\nb\n-->\n{block('c')}<!-- example: gpu -->\n{block('d')}{block('e')}"
        f"<!-- example: skip, it needs vLLM -->\n{block('f')}```sh\ng\n```\n"
    )
    assert examples_in(page) == [
        ("a\n\nb\n", 1, False),
        ("c\n", 6, False),
        ("d\n", 10, True),
        ("e\n", 13, False),
    ]
    with pytest.raises(AssertionError, match="skip with a reason"):
        examples_in(f"<!-- example: skip -->\n{block('a')}")
