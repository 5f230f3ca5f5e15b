"""Builds the manual as a searchable site in `dist/manual`: `python -m tests.project.build_site`.

The pages keep the places that they have in the repository, so one link serves both. A link to a
page or a heading that does not exist fails the build.
"""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

ROOT = Path(__file__).parents[2]
SITE = ROOT / "dist" / "manual"
LINK = re.compile(r"\[([^]]+)\]\(([^)#]+)\)")


def navigation():
    """Each row of the README's table of pages is a section."""
    sections = ['[[project.nav]]\nTurnwheel = "README.md"']
    manual = (ROOT / "README.md").read_text().partition("\n## Manual\n")[2]
    for title, links in re.findall(r"^\| (.+?) \| (\[.*) \|$", manual, re.MULTILINE):
        pages = [f"{{ {json.dumps(name)} = {json.dumps(to)} }}" for name, to in LINK.findall(links)]
        sections.append(f"[[project.nav]]\n{json.dumps(title)} = [{', '.join(pages)}]")
    return "\n\n".join(sections)


def copy_pages(folder):
    left_out = shutil.ignore_patterns(".*", "__pycache__", "node_modules", "dist")
    shutil.copytree(ROOT / "docs", folder / "docs", ignore=left_out)
    for name in ("README.md", "CHANGELOG.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    # Unlike GitHub's Markdown, the site's takes one word after a fence, and no escape in code.
    for page in folder.rglob("*.md"):
        text = page.read_text().replace("```python no-run", "```python")
        page.write_text(text.replace(" \\| ", " | "))


def build():
    with TemporaryDirectory() as name:
        project = Path(name)
        copy_pages(project / "pages")
        settings = (ROOT / ".ci" / "zensical.toml").read_text()
        (project / "zensical.toml").write_text(f"{settings}\n{navigation()}\n")
        command = [sys.executable, "-m", "zensical", "build", "--strict"]
        if failure := subprocess.run(command, cwd=project).returncode:
            sys.exit(failure)
        shutil.rmtree(SITE, ignore_errors=True)
        shutil.copytree(project / "site", SITE)
    print(f"Read it with: python -m http.server --directory {SITE}")


if __name__ == "__main__":
    build()
