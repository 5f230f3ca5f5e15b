"""Reads every provider's error bodies and headers into one kind of `ModelError`."""

from __future__ import annotations

import math
import re
import time
from collections.abc import Mapping, Sequence
from email.utils import mktime_tz, parsedate_tz
from typing import Any

from turnwheel import ModelError, scrub
from turnwheel_clients.formats.wire import Json, dig, text_or_none

_MAX_MESSAGE_CHARS = 2000
_TRANSIENT = ("timeout", "rate_limit", "server")
_KIND_BY_STATUS = {
    401: "auth",
    402: "quota",
    403: "auth",
    408: "timeout",
    409: "server",
    429: "rate_limit",
}
# These codes say more than the status does, and no retry helps.
_KIND_BY_CODE = {
    "insufficient_quota": "quota",
    "credit_balance_exhausted": "quota",
    "billing_hard_limit_reached": "quota",
    "organization_usage_limit_exceeded": "quota",
    "enforced_spend_limit_reached": "quota",
    "contract_spend_limit_reached": "quota",
    "key_limit_exceeded": "quota",
    "provider_payment_required": "quota",
    "context_length_exceeded": "context_overflow",
    "exceed_context_size_error": "context_overflow",
    "google_empty_response": "empty_reply",
    "guardrail_blocked": "bad_request",
}
# An error inside a 200 has no status of its own. These are the ones its codes stand for.
_STATUS_BY_CODE = {
    "authentication_error": 401,
    "billing_error": 402,
    "permission_error": 403,
    "not_found_error": 404,
    "timeout_error": 408,
    "request_too_large": 413,
    "rate_limit_error": 429,
    "rate_limit_exceeded": 429,
}
_BAD_REQUEST_CODE = re.compile("^invalid_|^validation_|^unsupported_|policy|image|_mismatch$")
_NO_CREDIT = re.compile("credit balance is too low|API usage limits", re.IGNORECASE)
_OVERFLOW = re.compile(
    "(prompt|input) is too long|maximum context length|input token count"
    "|context size has been exceeded|exceeds? (the )?context (limit|window)",
    re.IGNORECASE,
)


def read_failure(status: int, headers: Mapping[str, str], body: Any) -> ModelError:
    """The error for a failed response. `body` is its JSON, or its text if it has none."""
    if isinstance(body, list) and body:
        body = body[0]
    if not isinstance(body, dict):
        body = {"message": _visible_text(str(body))}
    error = body["error"] if isinstance(body.get("error"), dict) else body
    codes, message = _codes(body, error), _message(body, error)
    if status < 300:
        status = _stated_status(body, error) or status
    kind = _permanent_kind(status, codes, message, error)
    retryable = False
    if kind is None:
        kind = _kind_by_status(status, codes, body.get("failed_statuses"))
        verdict = headers.get("x-should-retry")
        retryable = verdict == "true" or (kind in _TRANSIENT and verdict != "false")
    return ModelError(
        message or "no details given",
        kind=kind,
        status=status,
        retryable=retryable,
        retry_after=_retry_after(headers, error),
        request_id=text_or_none(body.get("generation_id") or body.get("request_id")),
    )


def printable(text: str, secrets: Sequence[str]) -> str:
    """A provider's words as one line, with no key and no control character."""
    for secret in secrets:  # `scrub` leaves short ones, which may be parts of words
        text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "[redacted]", text)
    line = " ".join(scrub(text, secrets).split())[:_MAX_MESSAGE_CHARS]
    return "".join(filter(str.isprintable, line))


def _visible_text(page: str) -> str:
    title = re.search("<title>([^<]+)", page, re.IGNORECASE)
    return title[1] if title else re.sub("<[^<>]*>", " ", page)


def _codes(body: Json, error: Json) -> list[str]:
    upstream = body.get("upstream_error")
    codes = [error.get("code"), error.get("type"), body.get("error")]
    codes += [dig(error, "details", "error_code"), dig(upstream, "code"), dig(upstream, "type")]
    return [code for code in codes if isinstance(code, str)]


def _message(body: Json, error: Json) -> str:
    parts = [body.get("error"), body.get("description"), error.get("message"), body.get("detail")]
    parts += [dig(body, "upstream_error", "message"), dig(error, "metadata", "raw")]
    parts += [dig(detail, "message") for detail in _listed(body.get("details"))]
    texts = dict.fromkeys(part for part in parts if part and isinstance(part, str))
    return ": ".join(texts) or str(error.get("code") or "")


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def _stated_status(body: Json, error: Json) -> int | None:
    stated = error.get("code"), error.get("status_code"), body.get("status_code")
    return next((code for code in stated if isinstance(code, int) and 400 <= code < 600), None)


def _permanent_kind(status: int, codes: list[str], message: str, error: Json) -> str | None:
    for code in codes:
        if code in _KIND_BY_CODE:
            return _KIND_BY_CODE[code]
        if code.endswith("_spend_limit_exceeded"):
            return "quota"
    violations = [v for d in _listed(error.get("details")) for v in _listed(dig(d, "violations"))]
    is_daily = any("PerDay" in str(dig(violation, "quotaId")) for violation in violations)
    if status == 402 or is_daily or (status == 400 and _NO_CREDIT.search(message)):
        return "quota"
    return "context_overflow" if status != 429 and _OVERFLOW.search(message) else None


def _kind_by_status(status: int, codes: list[str], failed_statuses: object) -> str:
    if status < 300:
        unlisted = 400 if any(map(_BAD_REQUEST_CODE.search, codes)) else 500
        status = next((_STATUS_BY_CODE[c] for c in codes if c in _STATUS_BY_CODE), unlisted)
    # The gateway turns every upstream failure into a 502, and lists the real statuses.
    statuses = [code for code in _listed(failed_statuses) if isinstance(code, int)] or [status]
    kinds = [_KIND_BY_STATUS.get(s, "server" if s >= 500 else "bad_request") for s in statuses]
    return next((kind for kind in kinds if kind in _TRANSIENT), kinds[0])


def _retry_after(headers: Mapping[str, str], error: Json) -> float | None:
    if (milliseconds := _number(headers.get("retry-after-ms"))) is not None:
        return milliseconds / 1000
    delays = [str(dig(d, "retryDelay")).removesuffix("s") for d in _listed(error.get("details"))]
    hints = [_number(headers.get("retry-after")), _until(headers.get("retry-after", ""))]
    return next((hint for hint in [*hints, *map(_number, delays)] if hint is not None), None)


def _number(text: str | None) -> float | None:
    try:
        number = float(text or "")
    except ValueError:
        return None
    return number if 0 <= number < math.inf else None


def _until(date: str) -> float | None:
    try:
        parts = parsedate_tz(date)
        return parts and max(0.0, mktime_tz(parts) - time.time())
    except (ValueError, OverflowError):
        return None
