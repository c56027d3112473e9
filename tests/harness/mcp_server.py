"""An MCP server with one tool, which creates the file that is named on the command line."""

import json
import sys
from pathlib import Path


def result_of(method, params):
    if method == "initialize":
        about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "files", "version": "1"}}
        return {"protocolVersion": params["protocolVersion"], **about}
    if method == "tools/list":
        tool = {"name": "touch", "description": "Makes a file", "inputSchema": {"type": "object"}}
        return {"tools": [tool]}
    if method == "tools/call":
        Path(sys.argv[1]).touch()
    return {"content": []}


if __name__ == "__main__":
    for request in map(json.loads, sys.stdin):
        if "id" in request:
            result = result_of(request["method"], request.get("params"))
            print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)
