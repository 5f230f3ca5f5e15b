import os
import re
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from tests.clients.replies import answer
from tests.clients.server import KEY, Server
from tests.project.generate import GENERATED, ROOT
from turnwheel import Message, ModelResponse, ToolCall

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```([^\n]*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def steps_of(page):
    """The page's runnable blocks, as lines of one Python program."""
    text = page.read_text()
    for block in BLOCK.finditer(text):
        kind, body = block.groups()
        if file := re.match(r"# file: (\S+)", body):
            yield f"__import__('pathlib').Path({file[1]!r}).write_text({body!r})"
        elif kind == "python":
            source = "\n" * (text.count("\n", 0, block.start()) + 1) + body
            yield f"exec(compile({source!r}, {page.name!r}, 'exec'))"
        elif kind == "console":
            for command, shown in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", body, re.MULTILINE):
                code = re.search(r"^\[exit code (\d+)\]$", shown, re.MULTILINE)
                checked = f"{command}\ntest $? = {code[1] if code else 0}"
                yield f"__import__('subprocess').run({checked!r}, shell=True, check=True)"


def run_in(folder, program, **variables):
    env = {
        k: v
        for k, v in os.environ.items()
        if not k.startswith("TURNWHEEL_") and not k.endswith("_API_KEY")
    }
    env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{env['PATH']}"
    done = subprocess.run(
        [sys.executable, "-c", program],
        cwd=folder,
        env=env | variables,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if any(steps_of(page))], ids=lambda p: p.name
)
def test_the_examples_run(page, tmp_path):
    run_in(tmp_path, "\n".join(steps_of(page)))


def test_the_readmes_program_runs_against_a_provider(tmp_path):
    refund = ToolCall("call_x", "refund", {"order_id": "A-1042", "amount": 40})
    replies = Message.assistant("", [refund]), Message.assistant("It is on its way.")
    program = BLOCK.search(PAGES[0].read_text())[2]
    with closing(Server()) as server:
        server.will(*(answer(ModelResponse(reply)) for reply in replies))
        printed = run_in(tmp_path, program, OPENAI_API_KEY=KEY, OPENAI_BASE_URL=server.url)
    assert printed == "It is on its way.\n"
    assert server.requests[1].body["input"][-1]["output"] == "Refunded 40.0 dollars."


def anchors(page):
    titles = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(
        r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", BLOCK.sub("", page.read_text())
    ):
        target = page.parent / path if path else page
        assert target.is_file(), path  # The site has no page for a folder.
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def test_the_reference_has_every_name_that_the_manual_imports():
    files = [*PAGES, *(ROOT / "docs/examples").glob("**/*.py")]
    lines = re.compile(r"^from turnwheel(?:_clients|_stores)?\b\S* import ([\w, ]+)", re.MULTILINE)
    imports = [line for file in files for line in lines.findall(file.read_text())]
    names = {name for line in imports for name in line.split(", ")}
    described = re.findall(r"^(?:### |`)(\w+)", GENERATED["docs/api.md"](), re.MULTILINE)
    assert "create_chat_app" in names
    assert names - set(described) == set()


def test_the_reference_spells_out_options():
    reference = GENERATED["docs/api.md"]()
    assert "Unpack" not in reference and "<class" not in reference
    assert "grace_seconds" in reference.partition("#### Agent.work")[2].partition("####")[0]


@pytest.mark.parametrize("path", GENERATED)
def test_generated_files_are_current(path):
    assert (ROOT / path).read_text() == GENERATED[path](), "Run python -m tests.project.generate"
