"""Each provider's error bodies, and what they become."""

import time
from email.utils import formatdate

import pytest

from tests.clients.replies import delta, read, sse
from tests.clients.server import KEY
from turnwheel import ModelError

TRANSIENT = {"rate_limit", "server", "timeout", "bad_reply"}


def error(message="why", **fields):
    return {"error": {"message": message, **fields}}


def gateway(code, **fields):
    return {"error": code, "description": "why", "generation_id": "G-1", **fields}


def failure(*arguments, **options):
    with pytest.raises(ModelError) as caught:
        read(*arguments, **options)
    return caught.value


@pytest.mark.parametrize(
    ("status", "body", "kind"),
    [
        (301, {}, "bad_request"),
        (400, error(), "bad_request"),
        (401, error(), "auth"),
        (402, error(), "quota"),
        (408, error(), "timeout"),
        (409, error(), "server"),
        (429, error(), "rate_limit"),
        (529, error(type="overloaded_error"), "server"),
        (429, error(type="insufficient_quota"), "quota"),
        (429, error(code="project_spend_limit_exceeded"), "quota"),
        (429, error(details={"error_code": "enforced_spend_limit_reached"}), "quota"),
        (400, error("Your credit balance is too low"), "quota"),
        (429, [error(details=[{"violations": [{"quotaId": "RequestsPerDay"}]}])], "quota"),
        (429, [error(details=[{"violations": [{"quotaId": "RequestsPerMinute"}]}])], "rate_limit"),
        (400, error(code="context_length_exceeded"), "context_overflow"),
        (400, error("prompt is too long: 9 > 8"), "context_overflow"),
        (
            400,
            {"object": "error", "message": "the maximum context length is 8"},
            "context_overflow",
        ),
        (400, [error("The input token count (9) exceeds")], "context_overflow"),
        (500, error("Context size has been exceeded."), "context_overflow"),
        (429, gateway("key_limit_exceeded"), "quota"),
        (403, gateway("guardrail_blocked"), "bad_request"),
        (502, gateway("upstream_error"), "server"),
        (502, gateway("upstream_error", failed_statuses=[400]), "bad_request"),
        (502, gateway("upstream_error", failed_statuses=[400, 429]), "rate_limit"),
        (502, gateway("x", upstream_error={"code": "context_length_exceeded"}), "context_overflow"),
        (
            502,
            gateway("x", failed_statuses=[429], upstream_error={"code": "insufficient_quota"}),
            "quota",
        ),
        (502, gateway("provider_payment_required"), "quota"),
        (502, gateway("google_empty_response"), "empty_reply"),
        (200, error(code=429), "rate_limit"),
        (200, error(code=402), "quota"),
        (200, [error(code=400)], "bad_request"),
        (200, error(type="invalid_request_error"), "bad_request"),
        (500, error(code=[], details=7, type={}), "server"),
        (200, 5, "bad_reply"),
        (200, {}, "bad_reply"),
        (200, {"output": [{"type": "message", "content": [{"text": 5}]}]}, "bad_reply"),
    ],
)
def test_kind_and_retry(status, body, kind):
    raised = failure("phaseo", body, status)
    assert (raised.kind, raised.retryable) == (kind, kind in TRANSIENT)


@pytest.mark.parametrize(
    ("provider", "reply", "kind"),
    [
        ("openai", sse({"type": "error", "code": "context_length_exceeded"}), "context_overflow"),
        ("openai", sse({"type": "error", **error(code="rate_limit_exceeded")}), "rate_limit"),
        (
            "openai",
            sse({"type": "response.failed", "response": error(code="invalid_prompt")}),
            "bad_request",
        ),
        ("phaseo", sse(("response.completed", {"response": {"status": "failed"}})), "server"),
        ("phaseo", {"output": [], "finish_reason": "error"}, "server"),
        ("anthropic", sse(("error", error(type="overloaded_error"))), "server"),
        ("anthropic", sse(("error", "not JSON")), "server"),
        ("anthropic", {"content": [], "stop_reason": "schema_enforcement_failed"}, "server"),
        ("openrouter", sse(delta(content="a"), {**delta("error"), **error(code=401)}), "auth"),
        ("openrouter", {"choices": [{"finish_reason": "error", **error(code=400)}]}, "bad_request"),
        ("deepseek", sse(delta("insufficient_system_resource"), "[DONE]"), "server"),
        ("vllm", sse("{not JSON", "[DONE]"), "bad_reply"),
    ],
)
def test_failures_inside_a_200(provider, reply, kind):
    raised = failure(provider, reply)
    assert (raised.kind, raised.retryable) == (kind, kind in TRANSIENT)


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"retry-after-ms": "250", "retry-after": "9"}, 0.25),
        ({"retry-after": "9"}, 9),
        ({"retry-after": "Thu, 01 Jan 1998 00:00:00 GMT"}, 0),
        *[({"retry-after": text}, 14) for text in ("soon", "nan", "inf", "-1")],
    ],
)
def test_retry_hints_in_order_of_precedence(headers, seconds):
    body = [error(details=[{"retryDelay": "14s"}])]
    assert failure("gemini", body, 429, headers).retry_after == seconds


def test_retry_after_as_a_date():
    headers = {"retry-after": formatdate(time.time() + 60, usegmt=True)}
    assert 30 < failure("openai", error(), 429, headers).retry_after <= 60


def test_the_server_can_overrule_the_status():
    assert failure("openai", error(), 400, {"x-should-retry": "true"}).retryable
    assert not failure("openai", error(), 500, {"x-should-retry": "false"}).retryable


def test_errors_carry_status_request_id_and_the_providers_message():
    raised = failure("phaseo", gateway("validation_error", details=[{"message": "bad key x"}]), 400)
    assert (raised.status, raised.request_id) == (400, "G-1")
    assert raised.message == "phaseo at 127.0.0.1 (HTTP 400): validation_error: why: bad key x"
    assert failure("openai", error(), 500, {"x-request-id": "r1"}).request_id == "r1"
    assert failure("anthropic", error(), 500, {"request-id": "r2"}).request_id == "r2"


def test_errors_hold_no_key_and_no_control_character():
    raised = failure("openai", error(f"Bad key {KEY}\x1b[2J\r\n" * 500), 401, {"x-request-id": KEY})
    assert KEY not in f"{raised!r} {vars(raised)}"
    assert raised.message.isprintable()
    assert len(raised.message) < 2100
