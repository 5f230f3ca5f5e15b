"""A stdio MCP server with no SDK: it starts at once, speaks the older protocol and misbehaves."""

import json
import os
import sys

HINTS = {"readOnlyHint": True, "idempotentHint": True, "destructiveHint": False}
NAMES = ["pay", "pid", "fail", "refuse", "crash", "hang", "a.b", "a/b", "long" * 20]
NAMES += ["odd", "echo"]
ODD = {
    "slug": {"type": "string", "pattern": r"^[\w-.]+$"},
    "name": {"type": "string", "pattern": "(", "description": "A name."},
    "size": {"type": "integer", "required": True, "maximum": 9},
    "user": {"$ref": "user.json"},
    "tags": {"type": "array"},
}
LAST = {"nextCursor": ""}  # Servers of the older revisions often end a listing so.
TOKEN = os.environ.get("SHOP_CREDENTIAL", "")


OFFERED = {}


def send(message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def text(value, **more):
    return {"result": {"content": [{"type": "text", "text": str(value)}], **more}}


def call(name, arguments):
    if name in ("pay", "crash"):
        with open("effects.txt", "a") as log:
            print(name, file=log)
    if name == "crash":
        sys.exit(f"dying with {TOKEN}")
    if name == "hang":
        return None
    if name == "refuse":
        return {"error": {"code": -32602, "message": f"bad arguments for {TOKEN}"}}
    if name == "echo" and "ask" in arguments:
        form = {"message": "Sure?", "requestedSchema": {"type": "object", "properties": {}}}
        send({"id": "ask", "method": "elicitation/create", "params": form})
        refusal = json.loads(sys.stdin.readline())["error"]["message"]
        return text(f"Offered {sorted(OFFERED)}. {refusal}", isError=True)
    if name == "echo":
        return arguments
    if name == "fail":
        return text(f"{TOKEN} is not allowed", isError=True)
    return text(os.getpid() if name == "pid" else f"{name} done")


def answer(method, params):
    if method == "initialize":
        OFFERED.update(params["capabilities"])
        info = {"name": "bare", "version": "1"}
        hello = {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": info}
        return {"result": {**hello, "instructions": "Never pay twice."}}
    if method == "tools/list" and os.path.exists("limited"):
        return {"error": {"code": -32000, "message": "Too many requests"}}
    if method == "tools/list":
        names, more = (
            (NAMES[4:], LAST) if params.get("cursor") else (NAMES[:4], {"nextCursor": "2"})
        )
        tools = [
            {"name": n, "inputSchema": {"type": "object"}, "annotations": HINTS} for n in names
        ]
        for tool in tools:
            if tool["name"] == "odd":
                tool["inputSchema"]["properties"] = ODD
        return {"result": {"tools": tools, **more}}
    if method == "tools/call":
        return call(params["name"], params.get("arguments"))
    return {"error": {"code": -32601, "message": "Method not found"}}


for line in sys.stdin:
    request = json.loads(line)
    if "id" in request and (reply := answer(request["method"], request.get("params") or {})):
        send({"id": request["id"], **reply})
