"""The SDK's own server, whose tools return values of several types."""

from mcp.server.mcpserver import MCPServer

server = MCPServer("shop", log_level="CRITICAL")
VALUES = {
    "is_locked": False,
    "count": 3,
    "digits": "3",
    "names": ["a", "b"],
    "nobody": [],
    "totals": {"result": 5},
}


@server.tool()
def is_locked() -> bool:
    return VALUES["is_locked"]


@server.tool()
def count() -> int:
    return VALUES["count"]


@server.tool()
def digits() -> str:
    return VALUES["digits"]


@server.tool()
def names() -> list[str]:
    return VALUES["names"]


@server.tool()
def nobody() -> list[str]:
    return VALUES["nobody"]


@server.tool()
def totals() -> dict[str, int]:
    return VALUES["totals"]


if __name__ == "__main__":
    server.run()
