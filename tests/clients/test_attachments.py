"""Images and documents, on every wire format."""

import json

import pytest

from tests.clients.replies import ask, body_for
from tests.clients.test_requests import validator
from turnwheel import File, Image, Message, ModelError, ModelRequest, ToolCall
from turnwheel_clients.providers import PROVIDERS

PNG = Image.from_bytes(b"\x89PNG", "image/png")
PDF = File.from_bytes(b"%PDF-1", "application/pdf", "terms.pdf")
TURN = (
    Message.user("Look", [PNG], [PDF]),
    Message.assistant("", [ToolCall("a", "scan", {}), ToolCall("b", "scan", {})]),
    Message("tool", "Scanned", tool_call_id="a", name="scan", images=[PNG], files=[PDF]),
    Message("tool", "Blank", tool_call_id="b", name="scan"),
)


def kinds(parts):
    return [part["type"] for part in parts]


def test_anthropic_gets_them_inside_the_result():
    question, _, results = body_for("anthropic", messages=TURN)["messages"]
    scanned = results["content"][0]["content"]
    assert kinds(question["content"]) == kinds(scanned) == ["text", "image", "document"]
    source = {"type": "base64", "media_type": "application/pdf", "data": "JVBERi0x"}
    assert scanned[2] == {"type": "document", "source": source, "title": "terms.pdf"}


def test_openai_gets_them_inside_the_result():
    question, _, _, scanned, _ = body_for("openai", messages=TURN)["input"]
    assert question["content"][1:] == scanned["output"][1:]
    assert kinds(scanned["output"]) == ["input_text", "input_image", "input_file"]
    assert scanned["output"][2]["file_data"] == PDF.url


@pytest.mark.parametrize("provider", ["phaseo", "openai-chat", "openrouter", "gemini"])
@pytest.mark.parametrize("later", [(), (Message.assistant("Seen"), Message.user("Thanks"))])
def test_where_results_are_text_they_follow_the_last_result(provider, later):
    body = body_for(provider, messages=TURN + later)
    items = body.get("input") or body["messages"]
    scanned, blank, attached = items[: len(items) - len(later)][-3:]
    assert [item.get("output") or item["content"] for item in (scanned, blank)] == [
        "Scanned",
        "Blank",
    ]
    assert attached["role"] == "user" and "call a" in attached["content"][0]["text"]
    assert attached["content"][1:] == items[0]["content"][1:]
    assert PNG.url in json.dumps(attached) and PDF.url in json.dumps(attached)


@pytest.mark.parametrize("provider", ["phaseo", "openai", "openai-chat"])
def test_they_follow_the_openapi_file(provider):
    schema, _ = validator("CreateChatCompletionRequest" if "chat" in provider else "CreateResponse")
    schema.validate(body_for(provider, messages=TURN))


@pytest.mark.parametrize("provider", PROVIDERS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_every_provider_reads_a_text_file(provider, encoding):
    file = File.from_bytes("größe;1".encode(encoding), "text/csv", "sizes.csv")
    text = json.dumps(
        body_for(provider, messages=[Message.user("", files=[file])]), ensure_ascii=False
    )
    assert "größe;1" in text and "sizes.csv" in text and "\ufeff" not in text


@pytest.mark.parametrize(
    ("provider", "item", "remedy"),
    [
        ("deepseek", PDF, "terms.pdf .* only text files"),
        ("llamacpp", PDF, "only text files"),
        ("vllm", Image(PDF.url), "only text files"),
        ("openai-chat", File("https://example.com/a.pdf"), "File.from_bytes"),
        ("ollama", Image("https://example.com/a.png"), "Image.from_bytes"),
        ("anthropic", File.from_bytes(b"PK", "application/zip"), "PDF and text"),
        ("anthropic", Image.from_bytes(b"BM", "image/bmp"), "PNG, JPEG"),
        ("openai", File("https://example.com/a.mp3"), "PDF, office and text"),
        ("openai", File.from_bytes(b"gr\xf6\xdfe", "text/plain"), "UTF-8"),
    ],
)
def test_what_a_provider_cannot_take_is_refused_unsent(provider, item, remedy, server, connect):
    attached = {"files" if isinstance(item, File) else "images": [item]}
    request = ModelRequest("a", "m", messages=[Message("user", **attached)])
    with pytest.raises(ModelError, match=remedy) as caught:
        ask(connect(provider), request=request)
    assert (caught.value.kind, caught.value.retryable) == ("bad_request", False)
    for role in ("tool", "user"):  # A background call's outcome has the user's role.
        result = Message(role, tool_call_id="a", **attached)
        assert "which cannot be shown" in json.dumps(body_for(provider, messages=[result]))
    assert not server.requests


@pytest.mark.parametrize("provider", ["phaseo", "openai", "openai-chat", "anthropic", "gemini"])
@pytest.mark.parametrize("kind", ["application/zip", "application/x-tar", "audio/mpeg"])
def test_a_tools_file_that_cannot_be_sent_is_named(provider, kind):
    odd = File.from_bytes(b"PK\x03\x04", kind, "logs")
    result = Message("tool", "Packed", tool_call_id="a", images=[PNG], files=[odd, PDF])
    sent = json.dumps(body_for(provider, messages=[Message.user("Go"), TURN[1], result, TURN[3]]))
    assert f"[logs ({kind}), which cannot be shown]" in sent and "UEsDBA" not in sent
    assert "JVBERi0x" in sent and "iVBORw" in sent
