import os

import pytest

from tests.support.kit import make
from turnwheel import ConfigError, ToolCall
from turnwheel.toolkits import skills

BODY = "Ask first.\n\n---\nThen pay."
SKILL = f"---\nname: refunds\ndescription: How to refund an order.\n---\n\n{BODY}\n"


@pytest.fixture
def home(tmp_path):
    (home := tmp_path / "skills" / "folder").mkdir(parents=True)
    (home / "SKILL.md").write_text(SKILL)
    return home


def load(home, **input):
    script = [ToolCall("c1", "load_skill", {"name": "refunds", **input})]
    return make([*script, "Done"], skills(home.parent)).run("Go").messages[2]


@pytest.mark.parametrize(
    "text",
    [
        SKILL,
        "\ufeff" + SKILL,
        SKILL.replace("\n", "\r\n"),
        "\n\n" + SKILL.replace("---\nname", "--- \n\nname"),
        SKILL.replace("How to refund", ">\n  How to\n  refund"),
        SKILL.replace("How to refund", "|\n  How to\n  refund"),
        SKILL.replace("refund an", "refund\n  an"),
        SKILL.replace("name:", "metadata: {version: 1.0, on: [a]}\nname:"),
    ],
)
def test_a_skill_loads_however_it_was_saved(home, text):
    (home / "SKILL.md").write_bytes(text.encode())
    tool = skills(home.parent)
    assert tool.read_only and tool.description.endswith("\n- refunds: How to refund an order.")
    assert load(home).content == BODY


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (b"", "must begin with"),
        (b"---\nname: a\n", "must begin with"),
        (b"---\nname: a\n---\n", "needs a description"),
        (b"---\n- a\n---\n", "needs a description"),
        (b"---\nname: [a]\ndescription: b\n---\n", "must be text"),
        (b"---\nname: a\ndescription: Use when: asked\n---\n", "(?s)Quote any value.*line 3"),
        (b"---\nname: caf\xe9\n---\n", "not UTF-8"),
        (b'---\ndescription: "\\U00110000"\n---\n', "YAML is invalid"),
        (b"-" * 1_000_001, "past the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_skill_is_named(home, data, problem):
    (home / "SKILL.md").write_bytes(data)
    with pytest.raises(ConfigError, match=problem) as caught:
        skills(home.parent)
    assert str(home / "SKILL.md") in str(caught.value)


def test_no_skill_and_two_of_one_name_are_errors(home):
    with pytest.raises(ConfigError, match="no skill in"):
        skills(home / "missing")
    (home.parent / "copy").symlink_to(home)
    with pytest.raises(ConfigError, match="both named 'refunds'"):
        skills(home.parent)


def test_a_skills_files_are_listed_and_read(home):
    (home / "forms").mkdir()
    (home / "forms/letter.txt").write_text("Dear customer")
    (home / ".env").write_text("KEY=1")
    assert load(home).content == f"{BODY}\n\nFiles that you can load too: forms/letter.txt"
    assert load(home, file="forms/../forms/letter.txt").content == "Dear customer"


def test_a_skill_may_itself_be_a_link(home, tmp_path):
    (linked := tmp_path / "mine" / "refunds").parent.mkdir()
    linked.symlink_to(home)
    assert load(linked).content == BODY


@pytest.mark.parametrize(
    "file",
    [
        *("../folder-two/secret", "{outside}/secret", "link", "linked/secret"),
        *(".env", "alias", "loop", "pipe", "missing", ".", "a\0b", "a" * 5000),
    ],
    ids=lambda file: repr(file[:20]),
)
def test_nothing_outside_or_hidden_is_read(home, file):
    (outside := home.with_name("folder-two")).mkdir()
    for secret in (outside / "secret", home / ".env"):
        secret.write_text("hunter2")
    links = {"link": outside / "secret", "linked": outside, "alias": ".env", "loop": "loop"}
    for name, target in links.items():
        (home / name).symlink_to(target)
    os.mkfifo(home / "pipe")
    result = load(home, file=file.format(outside=outside))
    assert result.outcome == "error" and "hunter2" not in result.content
    assert str(home) not in result.content.replace(str(outside), "")


def test_a_main_file_that_leads_out_is_refused(home, tmp_path):
    (home / "SKILL.md").rename(tmp_path / "elsewhere.md")
    (home / "SKILL.md").symlink_to(tmp_path / "elsewhere.md")
    with pytest.raises(ConfigError, match="leads out"):
        skills(home.parent)
