"""`handlers deploy` with the real Hub client against a loopback mock."""

import json
import shlex

import pytest

from handlers.cli.bundle import MANIFEST_PATH, build_requirements, collect_bundle_files
from handlers.cli.hub import is_client_supported
from tests.cli.mock_hub import TOKEN, make_region_statuses

DEPLOY_COMMAND = ("deploy", "lab/model", "--repo", "me/Model_Handler")
ENDPOINT_ID = "me/model-handler"

pytestmark = pytest.mark.skipif(
    not is_client_supported(), reason="test_hub_client.py covers an unsupported Hub client"
)


def make_size_metadata(num_parameters):
    return {"safetensors": {"total": num_parameters, "parameters": {"BF16": num_parameters}}}


@pytest.fixture
def hub(mock_hub, tiny_checkpoint):
    size_metadata = make_size_metadata(8_900_000_000)
    mock_hub.add_directory("lab/model", tiny_checkpoint("text")[0], **size_metadata)
    return mock_hub


def get_instance_id(hub):
    compute = hub.endpoints[ENDPOINT_ID]["compute"]
    return f"{compute['instanceType']}-{compute['instanceSize']}"


def get_environment(hub):
    model = hub.endpoints[ENDPOINT_ID]["model"]
    return model.get("env", {}) | model.get("secrets", {})


def test_first_deployment_creates_repository_and_endpoint(run_cli, hub):
    result = run_cli(*DEPLOY_COMMAND, "--max-replicas", 3, "--set", "max_beams=4", stdin="y\n")

    assert result.exit_code == 0, result.output
    repo, endpoint = hub.repos["me/Model_Handler"], hub.endpoints[ENDPOINT_ID]
    assert repo["private"]
    assert {"handler.py", "handlers/base.py"} < repo["files"].keys()
    assert b"timm" not in repo["files"]["requirements.txt"]
    assert endpoint["type"] == "private" and "Access      private: only the owner" in result.stderr
    assert endpoint["model"]["revision"] == hub.get_commit_hash("me/Model_Handler")
    assert endpoint["compute"]["instanceType"] == "nvidia-l40s"
    assert endpoint["compute"]["geoRegion"] == "us"
    assert endpoint["compute"]["scaling"] == {
        "minReplica": 0,
        "maxReplica": 3,
        "scaleToZeroTimeout": 15,
        "measure": {"pendingRequests": 64},
    }
    assert get_environment(hub) == {
        "HANDLERS_MODEL": "lab/model",
        "HANDLERS_MAX_BEAMS": "4",
        "TRUST_REMOTE_CODE": "true",
    }
    assert hub.replica_statuses == [200] and '" there"' in result.stderr
    url, curl = result.stdout.splitlines()[-2:]
    assert url == f"{hub.url}/replica"
    assert shlex.split(curl)[:4] == ["curl", url, "-H", "Authorization: Bearer $HF_TOKEN"]


@pytest.mark.parametrize(
    ("options", "stdin", "exit_code"), [(["--dry-run"], None, 0), ([], "n\n", 1), ([], "", 1)]
)
def test_nothing_is_created_without_confirmation(run_cli, hub, options, stdin, exit_code):
    result = run_cli(*DEPLOY_COMMAND, *options, stdin=stdin)
    assert (result.exit_code, hub.writes) == (exit_code, [])
    assert "nvidia-l40s" in result.stderr


def test_second_deployment_updates_and_resumes_endpoint(run_cli, hub):
    run_cli(*DEPLOY_COMMAND, "--yes")
    hub.repos["me/Model_Handler"]["files"]["handlers/custom.py"] = b"kept"
    hub.states, hub.writes = ["paused", "paused", "initializing", "running"], []

    result = run_cli(*DEPLOY_COMMAND, "--yes", "--gpu", "nvidia-a100", "--set", "load_bits=8")

    assert result.exit_code == 0, result.output
    assert [call[:2] for call in hub.writes[-2:]] == [
        ("PUT", f"/v2/endpoint/{ENDPOINT_ID}"),
        ("POST", f"/v2/endpoint/{ENDPOINT_ID}/resume"),
    ]
    files = hub.repos["me/Model_Handler"]["files"]
    assert files["handlers/custom.py"] == b"kept"
    assert files["requirements.txt"].decode() == build_requirements("text", quantized=True)
    assert b"bitsandbytes" in files["requirements.txt"]
    assert hub.endpoints[ENDPOINT_ID]["compute"]["instanceType"] == "nvidia-a100"
    assert hub.endpoints[ENDPOINT_ID]["model"]["revision"] == hub.get_commit_hash(
        "me/Model_Handler"
    )


def test_tokens_are_sent_only_as_secrets(run_cli, hub, monkeypatch):
    hub.repos["lab/model"]["gated"] = "manual"
    monkeypatch.setenv("HANDLERS_API_KEY", "open-sesame")

    result = run_cli(*DEPLOY_COMMAND, "--yes", "--secret", "HANDLERS_API_KEY")

    secrets = hub.endpoints[ENDPOINT_ID]["model"].pop("secrets")
    assert (secrets["HF_TOKEN"], secrets["HANDLERS_API_KEY"]) == (TOKEN, "open-sesame")
    non_secret_data = result.output + repr(hub.endpoints) + repr(hub.repos)
    assert TOKEN not in non_secret_data and "open-sesame" not in non_secret_data


def test_token_is_redacted_from_api_error(run_cli, hub):
    hub.create_error = 403, {"error": f"no payment method for {TOKEN}"}
    result = run_cli(*DEPLOY_COMMAND, "--yes")
    assert result.exit_code == 1
    assert "no payment method for ***" in result.stderr and TOKEN not in result.output


def test_existing_handler_in_model_repository_requires_force(run_cli, hub):
    files = hub.repos["lab/model"]["files"] | {"handler.py": b"user handler"}
    hub.add_repo("me/model-handler", files, private=True)
    command = ("deploy", "me/model-handler", "--repo", "me/model-handler", "--yes")

    assert "handler.py: already exists" in run_cli(*command).stderr
    assert hub.writes == []
    assert run_cli(*command, "--force").exit_code == 0
    assert files["handler.py"] != b"user handler"
    # The weights are mounted, so no token is needed.
    assert get_environment(hub) == {"TRUST_REMOTE_CODE": "true"}


def test_endpoint_of_another_repository_is_not_updated(run_cli, hub):
    run_cli(*DEPLOY_COMMAND, "--yes")
    hub.writes = []
    result = run_cli(
        "deploy", "lab/model", "--repo", "me/other", "--name", "model-handler", "--yes"
    )
    assert "serves me/Model_Handler" in result.stderr and hub.writes == []


@pytest.mark.parametrize(
    ("states", "replica_status", "message"),
    [
        (["failed"], 200, "failed (out of memory)"),
        (["initializing"], 200, "still initializing after 0 s, and may be billed"),
        (["running"], 400, "running and billed, but the test request failed: replica error"),
    ],
)
def test_startup_failure_exits_with_error(run_cli, hub, states, replica_status, message):
    hub.states, hub.replica_statuses, hub.status_message = states, [replica_status], "out of memory"
    result = run_cli(*DEPLOY_COMMAND, "--yes", "--wait", 0)
    assert result.exit_code == 1 and message in result.stderr


@pytest.mark.parametrize(
    ("num_parameters", "options", "message"),
    [
        (256_000_000, [], "nvidia-l4 x1, 24 GB, $0.80 per replica-hour"),
        (256_000_000, ["--num-gpus", 2], "nvidia-a100 x2,"),
        (256_000_000, ["--gpu", "nvidia-t4"], "nvidia-t4 x1,"),
        (7_000_000_000, ["--set", "dtype=float32"], "nvidia-l40s x1,"),
        (11_000_000_000, ["--gpu", "nvidia-l4"], "nvidia-l4 x1,"),
        (16_400_000_000, [], "nvidia-l40s x1,"),
        (33_000_000_000, [], "nvidia-h200 x1,"),
        (33_000_000_000, ["--set", "load_bits=8"], "nvidia-l40s x1,"),
        (73_000_000_000, ["--num-gpus", 2], "nvidia-h200 x2,"),
        (256_000_000, ["--cpu"], "intel-spr x4, 8 GB"),
        (256_000_000, ["--num-cpus", 16], "intel-spr x16,"),
    ],
)
def test_instance_is_selected_by_weight_size(run_cli, hub, num_parameters, options, message):
    hub.repos["lab/model"] |= make_size_metadata(num_parameters)
    assert f"Hardware    {message}" in run_cli(*DEPLOY_COMMAND, "--dry-run", *options).stderr


@pytest.mark.parametrize(
    ("num_parameters", "options", "message"),
    [
        (1, ["--gpu", "nvidia-l4", "--num-gpus", 2], "of nvidia-l4; expected one of [1, 4]"),
        (1, ["--num-cpus", 3], "--num-cpus 3: no such size"),
        (1, ["--gpu", "l4"], "no l4 instance; its types are nvidia-a100,"),
        (1, ["--cpu", "--gpu", "nvidia-l4"], "cannot be combined"),
        (73_000_000_000, [], "increase --num-gpus"),
        (16_000_000_000, ["--gpu", "nvidia-l4"], "about 32 GB, but nvidia-l4-x1 has 24 GB"),
        (16_000_000_000, ["--cpu"], "intel-spr-x16 has 32 GB"),
    ],
)
def test_impossible_instance_is_rejected(run_cli, hub, num_parameters, options, message):
    hub.repos["lab/model"] |= make_size_metadata(num_parameters)
    result = run_cli(*DEPLOY_COMMAND, "--yes", *options)
    assert (result.exit_code, hub.writes) == (1, [])
    assert message in result.stderr


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"deprecated": True}, "is deprecated"),
        ({"geoRegions": make_region_statuses(us="not_available")}, "is not available in us"),
        ({"quota": {"maxAccelerators": 1, "usedAccelerators": 1}}, "exceeds the quota (1 of 1"),
    ],
)
def test_unavailable_instance_is_used_only_by_an_endpoint_that_has_it(
    run_cli, hub, overrides, cause
):
    run_cli(*DEPLOY_COMMAND, "--yes")
    hub.hardware["nvidia-l40s-x1"] |= overrides
    new_command = (*DEPLOY_COMMAND, "--name", "new", "--dry-run")

    assert "nvidia-a100 x1" in run_cli(*new_command).stderr
    assert f"nvidia-l40s-x1 {cause}" in run_cli(*new_command, "--gpu", "nvidia-l40s").stderr
    assert run_cli(*DEPLOY_COMMAND, "--yes").exit_code == 0
    assert get_instance_id(hub) == "nvidia-l40s-x1"


def test_cpu_endpoint_is_created(run_cli, hub):
    hub.repos["lab/model"] |= make_size_metadata(135_000_000)
    assert run_cli(*DEPLOY_COMMAND, "--yes", "--cpu").exit_code == 0
    assert hub.endpoints[ENDPOINT_ID]["compute"]["accelerator"] == "cpu"
    assert get_instance_id(hub) == "intel-spr-x4"


def test_update_changes_the_region_only_if_requested(run_cli, hub):
    for options, expected in [(["--region", "eu"], "eu"), ([], "eu"), (["--region", "us"], "us")]:
        assert run_cli(*DEPLOY_COMMAND, "--yes", *options).exit_code == 0
        assert hub.endpoints[ENDPOINT_ID]["compute"]["geoRegion"] == expected

    hub.hardware["nvidia-l40s-x1"]["geoRegions"] = make_region_statuses(eu="not_available")
    hub.writes = []
    result = run_cli(*DEPLOY_COMMAND, "--yes", "--region", "eu", "--gpu", "nvidia-l40s")
    assert "not available in eu" in result.stderr and hub.writes == []


@pytest.mark.parametrize(
    ("access", "clients"),
    [
        ("authenticated", "anyone with a Hugging Face account"),
        ("public", "anyone, without a token"),
    ],
)
def test_open_endpoint_is_reported_on_every_update(run_cli, hub, access, clients):
    result = run_cli(*DEPLOY_COMMAND, "--yes", "--access", access)
    assert f"Access      {access}: {clients}" in result.stderr

    for option in ("--dry-run", "--yes"):
        result = run_cli(*DEPLOY_COMMAND, option)
        assert result.exit_code == 0 and f"is open to {clients}" in result.stderr
        assert f"Access      {access}" in result.stderr
    assert hub.endpoints[ENDPOINT_ID]["type"] == access


def test_legacy_protected_endpoint_is_reported_as_open(run_cli, hub):
    run_cli(*DEPLOY_COMMAND, "--yes")
    assert "is open to" not in run_cli(*DEPLOY_COMMAND, "--dry-run").stderr
    hub.endpoints[ENDPOINT_ID]["type"] = "protected"
    assert "is open to anyone with" in run_cli(*DEPLOY_COMMAND, "--dry-run").stderr


def test_update_rejects_a_different_access_level(run_cli, hub):
    run_cli(*DEPLOY_COMMAND, "--yes", "--access", "authenticated")
    hub.writes = []
    result = run_cli(*DEPLOY_COMMAND, "--yes", "--access", "private")
    assert (result.exit_code, hub.writes) == (1, [])
    assert "hf endpoints delete model-handler --namespace me" in result.stderr
    assert run_cli(*DEPLOY_COMMAND, "--yes", "--access", "authenticated").exit_code == 0


def test_failed_polls_do_not_end_the_wait(run_cli, hub):
    invalid_json, not_found = (200, b"<html>"), (404, {})
    hub.poll_errors = [(502, {})] * 8 + [(429, {}), invalid_json] + ([not_found] * 4 + [None]) * 2
    hub.states = ["pending"] * 3 + ["running"]
    result = run_cli(*DEPLOY_COMMAND, "--yes")
    assert (result.exit_code, hub.poll_errors) == (0, []), result.output


@pytest.mark.parametrize(
    ("status", "timeout_s", "message"),
    [(404, 1800, "The last 5 polls failed"), (502, 0, "The last poll failed")],
)
def test_persistent_poll_failure_is_reported(run_cli, hub, status, timeout_s, message):
    hub.poll_errors = [(status, {})] * 10
    result = run_cli(*DEPLOY_COMMAND, "--yes", "--wait", timeout_s)
    assert result.exit_code == 1 and message in result.stderr and "may be billed" in result.stderr


def test_adapter_size_includes_base_model(run_cli, hub):
    hub.repos["lab/model"] |= make_size_metadata(14_000_000_000) | {"gated": "auto"}
    options = json.dumps({"base_model_name_or_path": "lab/model"}).encode()
    hub.add_repo("lab/lora", {"adapter_config.json": options, "adapter_model.bin": bytes(64)})
    plan = run_cli("deploy", "lab/lora", "--repo", "me/lora", "--dry-run").stderr
    assert "28.0 GB" in plan and "nvidia-l40s" in plan and "HF_TOKEN" in plan


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--repo", "no-owner"], "USER/NAME"),
        (["--name", "Bad Name"], "lowercase"),
        (["--min-replicas", 2], "--max-replicas"),
        (["--set", "api_key=sesame"], "--secret HANDLERS_API_KEY"),
        (["--secret", "sesame"], "name of a non-empty environment variable"),
    ],
)
def test_invalid_options_fail_before_any_write(run_cli, hub, options, message):
    result = run_cli(*DEPLOY_COMMAND, "--yes", *options)
    assert (result.exit_code, hub.writes) == (1, [])
    assert message in result.stderr and "sesame" not in result.output


def test_only_dry_run_works_without_token(run_cli, hub, monkeypatch):
    monkeypatch.delenv("HF_TOKEN")
    assert "hf auth login" in run_cli(*DEPLOY_COMMAND, "--yes").stderr
    result = run_cli(*DEPLOY_COMMAND, "--dry-run")
    assert result.exit_code == 0 and "the hardware list requires a Hub token" in result.stderr


def test_update_deletes_stale_files_of_previous_bundle(run_cli, hub, previous_bundle):
    hub.add_repo("me/Model_Handler", previous_bundle, private=True)
    assert run_cli(*DEPLOY_COMMAND, "--yes").exit_code == 0
    files = hub.repos["me/Model_Handler"]["files"]
    del files[MANIFEST_PATH]
    assert files == collect_bundle_files("text")
