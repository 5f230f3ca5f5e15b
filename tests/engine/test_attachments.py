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


def picky(request):
    """A model with a window of 50,000 characters, in which an attachment counts by its size."""
    if "Write the summary" in request.instructions:
        return "A summary."
    size = sum(len(m.content) + sum(len(file.url) for file in m.files) for m in request.messages)
    too_long = ModelError("Too long.", kind="context_overflow", retryable=False)
    return too_long if size > 50_000 else "Fine."


BOOK = File.from_bytes(b"%PDF-" + b"x" * 60_000, "application/pdf", "book.pdf")


@pytest.mark.parametrize("compaction", [None, Compaction(100_000)])
@pytest.mark.parametrize("message", ["Read: " + "x" * 60_000, Message.user("Read:", files=[BOOK])])
def test_a_message_that_is_too_long_fails_only_its_own_turn(message, compaction):
    agent = make(picky, compaction=compaction)
    agent.run("Hi", run_id="r")
    with pytest.raises(ModelError, match="Too long"):
        agent.follow_up("r", message)
    asked = len(agent.client.requests)
    for _ in range(10):
        done = agent.follow_up("r", "Go on. " * 200)
    assert len(agent.client.requests) == asked + 10  # No limit was lowered for good.
    (cut,) = [m.content for m in agent.client.requests[-1].messages if m.content[:5] == "Read:"]
    assert "too long" in cut and len(cut) < 2100
    assert done.messages[2] == (Message.user(message) if isinstance(message, str) else message)
    assert agent.replay("r").divergence is None


def test_a_paste_that_only_just_fitted_does_not_end_the_conversation():
    agent = make(picky)
    agent.run("x" * 49_990, run_id="r")
    with pytest.raises(ModelError):
        agent.follow_up("r", "And what of that?")
    assert agent.follow_up("r", "Hello?").output == "Fine."


def test_an_attachment_that_overflows_is_summarised_and_lowers_no_limit():
    half = File.from_bytes(b"%PDF-" + b"x" * 25_000, "application/pdf")
    agent = make(picky, compaction=Compaction(100_000))
    agent.run(Message.user("One", files=[half]), run_id="r")
    agent.follow_up("r", Message.user("Two", files=[half]))
    for _ in range(10):
        agent.follow_up("r", "Go on. " * 200)
    assert [each.trigger for each in agent.runs.history("r")].count("compact") == 1
    assert agent.replay("r").divergence is None


def photo(number, size=100):
    return Image.from_bytes(str(number).encode().ljust(size), "image/png")


@pytest.mark.parametrize("compaction", [None, Compaction(100_000)])
def test_old_attachments_leave_the_request_a_few_at_a_time(compaction):
    agent = make(lambda _: "Seen.", compaction=compaction)
    agent.run("Hi", run_id="r")
    for number in range(9):
        done = agent.follow_up("r", Message.user("Look", [photo(number, 3_000_000)]))
    sent = [sum(len(m.images) for m in request.messages) for request in agent.client.requests]
    assert sent == [0, 1, 2, 3, 4, 2, 3, 4, 2, 3]
    assert "no longer shown" in agent.runs.request(done).messages[2].content
    assert sum(len(m.images) for m in done.messages) == 9 and not agent.replay("r").divergence


def test_attachments_that_have_left_the_request_are_not_read(monkeypatch):
    store = (first := make(lambda _: "Seen.")).runs.store
    first.run("Hi", run_id="r")
    for number in range(200):
        first.follow_up("r", Message.user("Look", [photo(number)]))
    reads, real = [], store.read
    monkeypatch.setattr(store, "read", lambda *args: reads.append(args) or real(*args))
    agent = make(lambda request: f"{sum(len(m.images) for m in request.messages)}", store=store)
    done = agent.follow_up("r", "How many?")
    assert 20 <= int(done.output) <= 40 and len(reads) <= int(done.output)
    assert [image for m in done.messages for image in m.images] == [*map(photo, range(200))]


def test_a_provider_with_a_smaller_limit_loses_one_turn_and_not_all():
    too_large = ModelError("Too large.", kind="bad_request", status=413, retryable=False)
    agent = make(lambda r: too_large if sum(len(m.images) for m in r.messages) > 1 else "Seen.")
    agent.run(Message.user("Look", [photo(0)]), run_id="r")
    with pytest.raises(ModelError):
        agent.follow_up("r", Message.user("Look", [photo(1)]))
    assert agent.follow_up("r", Message.user("Again", [photo(1)])).output == "Seen."


@pytest.mark.parametrize("compaction", [None, Compaction(10**6)])
@pytest.mark.parametrize("turns", [38, 60])
def test_an_edit_of_a_long_run_keeps_its_attachments_and_sends_its_own(turns, compaction):
    store = (first := make(lambda _: "Seen.", compaction=compaction)).runs.store
    first.run("Hi", run_id="r")
    for number in range(turns):
        first.follow_up("r", Message.user("Look", [photo(number)]))
    agent = make(lambda _: "Seen.", store=store, compaction=compaction)
    done = agent.follow_up("r", Message.user("This", [photo(99)]), replacing=40)
    kept = [*map(photo, [*range(19), 99])]
    assert [image for m in done.messages for image in m.images] == kept
    sent = [image for m in agent.client.requests[-1].messages for image in m.images]
    assert sent and sent == kept[-len(sent) :] and not agent.replay("r").divergence
