"""Images and files that are nested in a result, or that a provider refuses."""

from dataclasses import dataclass

import attrs
import pydantic
import pytest

from tests.support.kit import call, make, recorder
from turnwheel import Compaction, File, Image, InvalidValue, Message, ModelError, window

IMAGE = Image.from_bytes(b"x" * 3000, "image/png")
REFUSAL = ModelError("The image is damaged.", kind="bad_request", retryable=False)


@dataclass
class Shot:
    image: Image


@attrs.frozen
class Scan:
    image: Image


class Page(pydantic.BaseModel, arbitrary_types_allowed=True):
    image: Image


@pytest.mark.parametrize(
    ("output", "text"),
    [
        ([{"image": IMAGE}], '[{"image":"(attached image)"}]'),
        ({"pages": [{"n": IMAGE}]}, '{"pages":[{"n":"(attached image)"}]}'),
        *((kind(image=IMAGE), '{"image":"(attached image)"}') for kind in (Shot, Scan, Page)),
        (["See:", IMAGE, {"url": "x"}], 'See:\n{"url":"x"}'),
    ],
)
def test_an_image_at_any_depth_of_a_result_is_attached(output, text):
    result = make([call("scan"), "Done."], recorder("scan", [], output)).run("Go").messages[2]
    assert (result.content, result.images) == (text, (IMAGE,))


@pytest.mark.parametrize(
    "options", [{}, {"shape_messages": window(20)}, {"compaction": Compaction(50_000)}]
)
def test_a_refused_attachment_does_not_fail_later_turns(options):
    script = ["A cat.", REFUSAL, call("scan"), REFUSAL, "Fine."]
    agent = make(script, recorder("scan", [], IMAGE), **options)
    agent.run(Message.user("What is this?", [IMAGE]), run_id="r")
    for message in (Message.user("And this?", [IMAGE]), "Scan it then."):
        with pytest.raises(ModelError):
            agent.follow_up("r", message)
    done = agent.follow_up("r", "Forget it.")
    sent = agent.client.requests[-1].messages
    assert [at for at, message in enumerate(sent) if message.images] == [0]
    assert [at for at, message in enumerate(sent) if "left out" in message.content] == [2, 5]
    assert sum(len(message.images) for message in done.messages) == 3
    assert agent.replay("r").divergence is None


def test_another_try_of_the_same_turn_sends_the_attachment_again():
    agent = make([REFUSAL, "A cat."])
    with pytest.raises(ModelError):
        agent.run(Message.user("What is this?", [IMAGE]), run_id="r")
    agent.continue_run("r", model="other/model")
    assert agent.client.requests[-1].messages[0].images == (IMAGE,)


@pytest.mark.parametrize(
    "options",
    [
        {"compaction": Compaction(5000)},
        {"shape_messages": lambda run: [attrs.evolve(m, content="?") for m in run.messages]},
    ],
)
def test_a_refused_attachment_is_left_out_of_a_clipped_or_rewritten_message(options):
    scan = recorder("scan", [], ["x" * 6000, IMAGE])
    agent = make([call("scan"), REFUSAL, "Fine."], scan, **options)
    with pytest.raises(ModelError):
        agent.run("Scan it.", run_id="r")
    agent.follow_up("r", "Forget it.")
    assert not any(message.images for message in agent.client.requests[-1].messages)
    assert agent.replay("r").divergence is None


def test_a_refused_attachment_of_the_history_does_not_fail_later_turns():
    agent = make([REFUSAL, "Fine."])
    with pytest.raises(ModelError):
        agent.run("Hi", run_id="r", history=[Message.user("See", [IMAGE]), Message.assistant("Oh")])
    agent.follow_up("r", "Hello?")
    assert not any(message.images for message in agent.client.requests[-1].messages)


def test_a_link_that_has_expired_does_not_fail_later_turns():
    agent = make(["A cat.", "A dog.", REFUSAL, "Fine."])
    agent.run(Message.user("This?", [IMAGE]), run_id="r")
    agent.follow_up("r", Message.user("This?", [Image("https://example.com/signed.png")]))
    with pytest.raises(ModelError):
        agent.follow_up("r", "Thanks.")
    agent.follow_up("r", "Hello?")
    assert [image for m in agent.client.requests[-1].messages for image in m.images] == [IMAGE]


def test_a_refused_summary_is_not_blamed_on_an_attachment():
    script = ["x" * 8000, REFUSAL, "A summary.", "A summary.", "A cat."]
    agent = make(script, compaction=Compaction(2500))
    agent.run("Hi", run_id="r")
    with pytest.raises(ModelError):
        agent.follow_up("r", Message.user("This?", [IMAGE]))
    agent.follow_up("r", "Hello?")
    assert any(message.images for message in agent.client.requests[-1].messages)


def test_a_pydantic_result_with_an_image_keeps_its_secrets():
    class Account(Page):
        note: str = pydantic.Field(exclude=True)
        key: pydantic.SecretStr = pydantic.Field(serialization_alias="apiKey")

    scan = recorder("scan", [], Account(image=IMAGE, note="private", key="hunter2"))
    result = make([call("scan"), "Done."], scan).run("Go").messages[2]
    assert result.content == '{"apiKey":"**********","image":"(attached image)"}'


def test_a_result_that_cannot_be_searched_for_attachments_is_still_saved():
    @dataclass
    class Link:
        url: str

    link = Link("x")
    del link.url
    scan = recorder("scan", [], {"url": "y", "link": link})
    assert make([call("scan"), "Done."], scan).run("Go").output == "Done."


@pytest.mark.parametrize(
    ("data", "given", "name", "sent"),
    [
        (b"\xff\xd8\xff\xe0\x00\x10JFIF", "image/png", "door.png", "image/jpeg"),
        (b"RIFF\n\x00\x00\x00WEBPVP8 ", "image/jpeg", "door.jpg", "image/webp"),
        (b"%PDF-1.7\n\x00", "application/octet-stream", "scan", "application/pdf"),
        (b"a,b\r\n1,2\r\n", "application/vnd.ms-excel", "orders.csv", "text/csv"),
        ("a,b".encode("utf-16"), "application/vnd.ms-excel", "orders.csv", "text/csv"),
        ("# Café\n".encode() * 999, "application/octet-stream", "notes.md", "text/plain"),
        (b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1\x00", "application/vnd.ms-excel", "a.xls", None),
        (b"PK\x03\x04\x14\x00", "application/octet-stream", "notes.md", None),
    ],
)
def test_an_attachments_content_decides_its_type(data, given, name, sent):
    file, agent = File.from_bytes(data, given, name), make(["Seen."])
    agent.run(Message.user("Look", files=[file]))
    assert agent.client.requests[0].messages[0].files == (
        File.from_bytes(data, sent or given, name),
    )


@pytest.mark.parametrize("role", ["user", "assistant"])
def test_content_blocks_are_refused(role):
    with pytest.raises(InvalidValue, match="images="):
        Message(role, [{"type": "image_url", "image_url": {"url": IMAGE.url}}])
