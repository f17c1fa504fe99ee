import gc
import logging
import os
import queue
import runpy
import sys
from types import SimpleNamespace

import pytest
from starlette.applications import Starlette

from handlers import CheckpointError
from handlers.families import EndpointHandler
from tests.server.servers import ROOT, STUB_HOST_PATH, http, serve_in_thread
from tests.subprocesses import run_python

SHORT_REQUEST = {"inputs": "Hello", "max_new_tokens": 2}


@pytest.fixture
def stub_host(tiny_checkpoint, monkeypatch):
    """The stub host's app, loaded in this process but not started."""
    monkeypatch.setenv("HF_MODEL_DIR", str(ROOT))
    monkeypatch.setenv("HANDLERS_MODEL", str(tiny_checkpoint("text")[0]))
    monkeypatch.setenv("HANDLERS_KV_CACHE_TOKENS", "1024")
    app = runpy.run_path(str(STUB_HOST_PATH))["app"]
    monkeypatch.setitem(sys.modules, "webservice_starlette", SimpleNamespace(app=app))
    yield app
    gc.unfreeze()
    logging.getLogger("handlers").setLevel(logging.NOTSET)


def test_api_key_protects_host_routes(stub_host, monkeypatch):
    monkeypatch.setenv("HANDLERS_API_KEY", "sesame")
    with serve_in_thread(stub_host) as url:
        assert http.get(f"{url}/host-route").status_code == 401
        assert http.get(f"{url}/host-route", headers={"X-API-Key": "sesame"}).text == "the host"
        assert http.get(f"{url}/health").text == "Ok"


def test_routes_are_mounted_before_host_startup(stub_host):
    sys.modules["webservice_starlette"].app = app = Starlette()
    handler = EndpointHandler("")
    with serve_in_thread(app) as url:
        assert http.post(url, json=SHORT_REQUEST).json() == handler(SHORT_REQUEST)
    handler.close()


def test_host_calls_handler_when_mount_routes_is_off(stub_host, monkeypatch, caplog):
    monkeypatch.setenv("HANDLERS_MOUNT_ROUTES", "false")
    with serve_in_thread(stub_host) as url:
        assert http.get(f"{url}/health").text == "the host"
        assert http.post(url, json=SHORT_REQUEST).json() == stub_host.state.handler(SHORT_REQUEST)
        assert (
            "cannot stream" in http.post(url, json=SHORT_REQUEST | {"stream": True}).json()["error"]
        )
    assert "mount_routes is off" in caplog.text
    assert "Ready in" in caplog.text


@pytest.mark.parametrize("cause", ["mount_routes", "app was not found", "UNLOAD_IDLE"])
def test_unenforceable_api_key_fails_startup(stub_host, monkeypatch, cause):
    if cause == "app was not found":
        sys.modules["webservice_starlette"].app = None
    monkeypatch.setenv("UNLOAD_IDLE", str(cause == "UNLOAD_IDLE"))
    with pytest.raises(CheckpointError, match=f"api_key cannot be enforced: .*{cause}"):
        EndpointHandler("", api_key="sesame", mount_routes=cause != "mount_routes")


def test_cuda_error_fails_health_check_and_exits_process(stub_host, monkeypatch):
    def raise_cuda_error(chunks):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    exit_codes = queue.Queue()
    monkeypatch.setattr(os, "_exit", exit_codes.put)
    with serve_in_thread(stub_host) as url:
        stub_host.state.handler.engine.model_runner.execute_model = raise_cuda_error
        response = http.post(url, json=SHORT_REQUEST)
        assert exit_codes.get(timeout=60) == 1
        assert response.json()["error_type"] == "generation"
        assert http.get(f"{url}/health").status_code == 503
        assert http.post(url, json=SHORT_REQUEST).status_code == 503


def test_torch_and_server_libraries_are_not_imported_without_host():
    code = (
        "import sys; from handlers.server.host import mount_on_host; mount_on_host(None); "
        "assert not {'torch', 'starlette', 'uvicorn', 'prometheus_client'} & sys.modules.keys()"
    )
    run_python("-c", code)
