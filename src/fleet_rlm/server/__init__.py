"""The workbench: HTTP, WebSocket, the web page and MCP."""
