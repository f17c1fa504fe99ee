"""The Hub client version check of `handlers deploy`. These tests also run on the host stacks."""

import huggingface_hub
from packaging.version import Version

from handlers.cli.hub import MIN_CLIENT_VERSION, is_client_supported


def test_feature_check_agrees_with_minimum_version():
    is_current = Version(huggingface_hub.__version__) >= Version(MIN_CLIENT_VERSION)
    assert is_client_supported() == is_current


def test_deploy_rejects_old_client_before_any_api_call(run_cli, monkeypatch):
    monkeypatch.delattr(huggingface_hub.HfApi, "list_inference_endpoints_hardware", raising=False)
    monkeypatch.setattr(huggingface_hub, "HfApi", None)  # Creating a client would raise TypeError.

    result = run_cli("deploy", "lab/magma", "--repo", "me/magma", "--dry-run")

    assert result.exit_code == 1
    assert f"huggingface_hub>=2.10, but {huggingface_hub.__version__} is" in result.stderr
    assert "pip install --upgrade" in result.stderr
