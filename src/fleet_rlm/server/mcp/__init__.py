"""MCP, on the official SDK. It needs the `mcp` extra."""
