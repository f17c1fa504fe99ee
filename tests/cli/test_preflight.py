"""`deploy` and `bundle` reject exactly what the loader rejects, without downloading weights."""

import sys

import pytest
import transformers
from huggingface_hub import constants

from handlers.cli.hub import is_client_supported
from handlers.cli.options import build_endpoint_settings
from handlers.cli.preflight import validate_checkpoint
from handlers.errors import CheckpointError
from handlers.families import EndpointHandler
from tests.cli.model_files import TRANSFORMERS_CONFIGS, ModelFiles
from tests.tiny.registry import FAMILIES

NORM_WEIGHT = "model.norm.weight"
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"


@pytest.fixture
def model(tmp_path, tiny_checkpoint):
    return ModelFiles(tmp_path / "lab", tiny_checkpoint)


@pytest.fixture(params=["deploy", "bundle"])
def run_command(request, run_cli, mock_hub, model, tmp_path, monkeypatch):
    """Publish `model` on the mock Hub and run the command. Return its stderr and exit code."""
    if request.param == "deploy" and not is_client_supported():
        pytest.skip("deploy requires a newer Hub client")
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    output_directory = tmp_path / "output"
    arguments = {
        "deploy": ("lab/model", "--repo", "me/handler", "--yes"),
        "bundle": (output_directory, "--model", "lab/model"),
    }

    def publish_and_run():
        for directory in model.directory.parent.iterdir():
            mock_hub.add_directory(f"lab/{directory.name}", directory)
        result = run_cli(request.param, *arguments[request.param], *model.options)
        assert mock_hub.weight_downloads == []
        assert bool(mock_hub.writes or output_directory.exists()) == (result.exit_code == 0)
        return result.stderr, result.exit_code

    return publish_and_run


VALID_MODELS = {
    "sharded": lambda model: model.copy_family("text").rewrite_weights(num_shards=3),
    "adapter": lambda model: model.write_adapter(),
    "8 bits": lambda model: model.copy_family("text").update_settings(load_bits=8),
    "4-bit adapter": lambda model: model.write_adapter().update_settings(load_bits=4),
    "QLoRA adapter with base_model": lambda model: model.write_adapter(
        base_model_name_or_path="lab/unknown-bnb-4bit"
    ).update_settings(base_model="lab/base_model"),
}


@pytest.mark.parametrize("case", VALID_MODELS)
def test_valid_model_is_fully_checked(run_command, model, mock_hub, case):
    VALID_MODELS[case](model)
    stderr, exit_code = run_command()
    assert exit_code == 0 and "Not checked" not in stderr, stderr
    paths = model.directory.parent.glob("*/*.safetensors")
    assert set(mock_hub.header_reads) == {(f"lab/{path.parent.name}", path.name) for path in paths}


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_is_accepted(run_command, model, family):
    model.copy_family(family)
    stderr, exit_code = run_command()
    assert exit_code == 0, stderr
    assert ("Not checked" in stderr) == any(model.directory.glob("*.bin"))


@pytest.mark.parametrize("family", FAMILIES)
def test_pickled_weights_are_reported_as_not_checked(run_command, model, family):
    model.copy_family(family)
    if not any(model.directory.glob("*.bin")):
        model.convert_to_pickle()
    stderr, exit_code = run_command()
    assert exit_code == 0, stderr
    assert "Not checked: tensor names and shapes" in stderr
    assert ".bin in lab/model is a pickle, which has no header" in stderr


@pytest.mark.parametrize("model_type", TRANSFORMERS_CONFIGS)
def test_transformers_model_is_accepted(run_command, model, model_type):
    model.write_transformers_model(model_type).update_settings(load_bits=8)
    stderr, exit_code = run_command()
    assert exit_code == 0 and stderr.count("Not checked") == 1, stderr
    assert f"checked with the local transformers {transformers.__version__}" in stderr


# Case: (a function that writes the model, a part of the loader's message).
INVALID_MODELS = {
    "vision LoRA": (lambda model: model.write_adapter("smolvlm"), "only a text model's adapter"),
    "DoRA": (lambda model: model.write_adapter(use_dora=True), "sets use_dora"),
    "pickled DoRA": (
        lambda model: model.write_adapter(use_dora=True).convert_to_pickle("adapter_model.bin"),
        "sets use_dora",
    ),
    "QLoRA base": (
        lambda model: model.write_adapter().update_config(
            "base_model", quantization_config={"quant_method": "bitsandbytes"}
        ),
        "already quantized",
    ),
    "LoRA rank mismatch": (lambda model: model.write_adapter(rank=3), "LoRA factor shapes"),
    "missing LoRA file": (
        lambda model: model.copy_family("multi_token").delete_file("adapter_model.bin"),
        "has no LoRA weights",
    ),
    "wrong encoder": (
        lambda model: model.copy_family("multi_token").update_config("encoder", model_type="bert"),
        "this adapter requires clip",
    ),
    "missing processor file": (
        lambda model: model.copy_family("smolvlm").delete_file("preprocessor_config.json"),
        "has no preprocessor_config.json",
    ),
    "missing processor file with pickled weights": (
        lambda model: (
            model.copy_family("smolvlm").convert_to_pickle().delete_file("preprocessor_config.json")
        ),
        "has no preprocessor_config.json",
    ),
    "missing tokenizer": (
        lambda model: model.copy_family("text").delete_file("tokenizer.json"),
        "tokenizer",
    ),
    "Kimi-VL with load_bits": (
        lambda model: model.copy_family("kimi_vl").update_settings(load_bits=8),
        "experts cannot be quantized",
    ),
    "invalid load_bits": (
        lambda model: model.copy_family("text").update_settings(load_bits=3),
        "use 16, 8 or 4",
    ),
    "missing weights": (
        lambda model: model.copy_family("text").delete_file("model.safetensors"),
        "has no weights",
    ),
    "missing shard": (
        lambda model: (
            model.copy_family("text")
            .rewrite_weights(num_shards=2)
            .delete_file("model-1.safetensors")
        ),
        "has no model-1.safetensors",
    ),
    "truncated header": (
        lambda model: model.copy_family("text").truncate_weights(20),
        "not a valid tensor file",
    ),
    "truncated data": (
        lambda model: model.copy_family("text").truncate_weights(10_000),
        "not a valid tensor file",
    ),
    "missing tensor": (
        lambda model: model.copy_family("text").rewrite_weights({NORM_WEIGHT: None}),
        f"{NORM_WEIGHT} is missing",
    ),
    "misshapen tensor": (
        lambda model: model.copy_family("text").rewrite_weights({NORM_WEIGHT: (3,)}),
        "has shape [3]",
    ),
    "unexpected tensor": (
        lambda model: model.copy_family("text").rewrite_weights({"score.weight": (3,)}),
        "unexpected tensors in the checkpoint: score.weight",
    ),
    "missing transformers tensor": (
        lambda model: model.write_transformers_model("gemma2").rewrite_weights({NORM_WEIGHT: None}),
        f"missing tensors: {NORM_WEIGHT}",
    ),
    "misshapen transformers tensor": (
        lambda model: model.write_transformers_model("gemma2").rewrite_weights({NORM_WEIGHT: (3,)}),
        f"mismatched tensors: {NORM_WEIGHT}",
    ),
    "unknown architecture": (
        lambda model: model.copy_family("text").update_config(model_type="unknown"),
        "has no causal LM of type 'unknown'",
    ),
}


@pytest.mark.parametrize("case", INVALID_MODELS)
def test_invalid_model_is_rejected_with_the_loader_message(run_command, model, case):
    write_model, expected_message = INVALID_MODELS[case]
    write_model(model)

    stderr, exit_code = run_command()

    assert exit_code == 1 and expected_message in stderr, stderr
    with pytest.raises(CheckpointError) as loader_error:
        EndpointHandler("lab/model", **model.settings)
    assert f"Error: {loader_error.value}\n" in stderr


def test_invalid_default_parameters_are_rejected(run_command, model):
    model.copy_family("text").update_settings(default_parameters='{"temperature": -1}')
    stderr, exit_code = run_command()
    assert exit_code == 1 and "temperature" in stderr


def test_unexpected_loader_exception_is_reported_in_one_line(run_command, model):
    model.copy_family("magma").update_config(text_config=None)
    stderr, exit_code = run_command()
    assert exit_code == 1 and "Error: cannot load lab/model: TypeError" in stderr


def test_path_on_the_endpoint_is_reported_as_not_checked(run_command, model):
    model.copy_family("multi_token").update_settings(encoder="/repository/encoder")
    stderr, exit_code = run_command()
    assert exit_code == 0 and "/repository/encoder exists only on the endpoint" in stderr


@pytest.mark.parametrize("run_command", ["deploy"], indirect=True)
def test_deploy_rejects_a_local_base_model(run_command, model):
    model.write_adapter().update_settings(base_model=model.directory.with_name("base_model"))
    stderr, exit_code = run_command()
    assert exit_code == 1 and "the endpoint cannot read" in stderr


@pytest.mark.parametrize("family", FAMILIES)
def test_local_checkpoint_is_fully_checked(tiny_checkpoint, family):
    directory, settings = tiny_checkpoint(family)
    assignments = [f"{name}={value}" for name, value in settings.items()]
    report = validate_checkpoint(directory, build_endpoint_settings(assignments))
    assert (report.family, report.skipped_checks) == (family, [])


def test_bundle_checks_local_pickled_weights(run_cli, model):
    model.copy_family("text").rewrite_weights({NORM_WEIGHT: None}).convert_to_pickle()
    assert f"{NORM_WEIGHT} is missing" in run_cli("bundle", model.directory).stderr
    assert not (model.directory / "handler.py").exists()


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json"])
def test_bundle_accepts_a_clone_with_lfs_pointers(run_cli, model, name):
    (model.copy_family("text").directory / name).write_text(LFS_POINTER)
    result = run_cli("bundle", model.directory)
    assert result.exit_code == 0 and f"{name} in model is a Git LFS pointer" in result.stderr


def test_bundle_applies_the_settings_that_it_checked(run_cli, model):
    model.copy_family("text")
    assert run_cli("bundle", model.directory, "--set", "load_bits=4").exit_code == 0
    assert "bitsandbytes" in (model.directory / "requirements.txt").read_text()
    last_line = (model.directory / "handler.py").read_text().splitlines()[-1]
    assert last_line == "os.environ.setdefault('HANDLERS_LOAD_BITS', '4')"


@pytest.mark.parametrize("run_command", ["bundle"], indirect=True)
def test_offline_bundle_reports_that_it_skipped_the_checks(run_command, model, monkeypatch):
    model.copy_family("text")
    run_command()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    stderr, exit_code = run_command()
    assert exit_code == 0 and "HF_HUB_OFFLINE is set" in stderr


@pytest.mark.real_weights
@pytest.mark.parametrize("name", ["SmolLM2-135M-Instruct", "SmolVLM-256M-Instruct"])
def test_real_model_is_checked_without_downloading_weights(run_cli, tmp_path, monkeypatch, name):
    cache_directory = tmp_path / "cache"
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache_directory))
    result = run_cli("bundle", tmp_path / "output", "--model", f"HuggingFaceTB/{name}")
    assert result.exit_code == 0 and "Not checked" not in result.stderr, result.stderr
    assert any(cache_directory.rglob("config.json"))
    assert not any(cache_directory.rglob("*.safetensors"))
