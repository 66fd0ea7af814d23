"""A real MCP server over stdio, for the tests."""

from mcp.server.mcpserver import Image, MCPServer

server = MCPServer("ward")


@server.tool()
def dose(name: str, kg: int) -> str:
    """Looks up a dose."""
    return f"{kg * 2} mg of {name}"


@server.tool(name="scans.view")
def view() -> Image:
    return Image(data=b"png", format="png")


if __name__ == "__main__":
    server.run()
