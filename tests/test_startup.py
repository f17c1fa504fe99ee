"""Startup callbacks, each test in a fresh interpreter."""

import json
import os

from tests.subprocesses import ROOT, run_python

STUB_HOST_DIRECTORY = ROOT / "tests" / "server" / "stub_host"

# Serves the stub host on a free loopback port and prints the responses of three routes.
QUERY_HOST_SCRIPT = """
import json, socket, threading
import httpx, uvicorn

listener = socket.create_server(("127.0.0.1", 0))
server = uvicorn.Server(uvicorn.Config("webservice_starlette:app", log_level="warning"))
base_url = f"http://127.0.0.1:{listener.getsockname()[1]}"

def run_server():
    with listener:  # if startup fails, closing it fails the client instead of blocking it
        server.run([listener])

server_thread = threading.Thread(target=run_server, daemon=True)
server_thread.start()
with httpx.Client(base_url=base_url, timeout=240, trust_env=False) as client:
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
    chat = client.post("/v1/chat/completions", json=body).raise_for_status().json()
    print(json.dumps([chat["object"], client.get("/health").text, client.get("/host-route").text]))
server.should_exit = True
server_thread.join()
"""


def test_importing_the_package_loads_no_heavy_library():
    module_names = run_python("-c", "import sys, handlers; print(*sys.modules)").split()
    assert "handlers.server.host" in module_names
    assert not {"torch", "starlette", "pydantic", "uvicorn"} & set(module_names)


def test_directly_imported_family_class_mounts_the_routes(tiny_checkpoint, tmp_path):
    (tmp_path / "handler.py").write_text("from handlers.families.text import EndpointHandler\n")
    output = run_python(
        "-c",
        QUERY_HOST_SCRIPT,
        PYTHONPATH=os.pathsep.join(map(str, [ROOT, STUB_HOST_DIRECTORY])),
        HF_MODEL_DIR=str(tmp_path),
        HANDLERS_MODEL=str(tiny_checkpoint("text")[0]),
        HANDLERS_DTYPE="float32",
        HANDLERS_KV_CACHE_TOKENS="1024",
    )
    assert json.loads(output) == ["chat.completion", "Ok", "the host"]


def test_serving_imports_no_smoke_test():
    imports = "handlers.server.app, handlers.families.minicpm, handlers.families.opencua"
    module_names = run_python("-c", f"import sys, {imports}; print(*sys.modules)").split()
    assert "handlers.families.minicpm.routes" in module_names
    assert not [name for name in module_names if name.endswith("smoke_tests")]
