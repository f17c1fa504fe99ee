import huggingface_hub
import pytest
from huggingface_hub.errors import LocalEntryNotFoundError

from handlers import CheckpointError
from handlers.checkpoint import Checkpoint, open_checkpoint
from handlers.checkpoint.files import METADATA_FILES
from handlers.families import FAMILIES, detect_family
from handlers.settings import Settings
from tests.subprocesses import ROOT, run_python
from tests.tiny import common
from tests.tiny.registry import FAMILIES as TINY_FAMILIES

COMMIT = "a" * 40


def make_checkpoint(directory, **config):
    common.write_json(directory, "config.json", config)
    return Checkpoint(directory)


def test_eos_token_ids_merge_all_three_configs(tmp_path):
    common.write_json(tmp_path, "generation_config.json", {"eos_token_id": [1, 2]})
    checkpoint = make_checkpoint(tmp_path, eos_token_id=0, text_config={"eos_token_id": 3})
    assert checkpoint.read_eos_token_ids() == {0, 1, 2, 3}


def test_invalid_directory_errors_name_the_cause(tmp_path):
    with pytest.raises(CheckpointError, match="neither a directory nor a Hub id"):
        Checkpoint(str(tmp_path / "typo"))
    with pytest.raises(CheckpointError, match=r"no config\.json.*HANDLERS_MODEL"):
        detect_family(Checkpoint(tmp_path))
    with pytest.raises(CheckpointError, match="no weights"):
        Checkpoint(tmp_path).open_weights()
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(CheckpointError, match=r"config\.json is not valid JSON"):
        detect_family(Checkpoint(tmp_path))


def test_hub_files_are_downloaded_once_from_one_commit(tmp_path, monkeypatch):
    common.write_json(tmp_path / COMMIT, "config.json", {"model_type": "llama"})
    calls = []

    def mock_download(repository, name, revision):
        calls.append((name, revision))
        if name != "config.json":
            raise LocalEntryNotFoundError("no connection")
        return tmp_path / COMMIT / name

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", mock_download)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    checkpoint = Checkpoint("owner/model", "v1")
    assert checkpoint.config == checkpoint.read_json("config.json") == {"model_type": "llama"}
    checkpoint.prefetch()
    assert sorted(calls[1:]) == [(name, COMMIT) for name in METADATA_FILES]
    del calls[1:]
    # A network error must not be treated as a missing file, which would silently drop EOS ids.
    with pytest.raises(CheckpointError, match=r"cannot download generation_config\.json"):
        checkpoint.read_eos_token_ids()
    assert calls == [("config.json", "v1"), ("generation_config.json", COMMIT)]


def test_open_checkpoint_prefers_model_setting_and_prefetches(tmp_path, monkeypatch):
    calls = []

    def mock_download(repository, name, revision):
        calls.append((repository, name, revision))
        return tmp_path / COMMIT / name

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", mock_download)
    assert open_checkpoint(tmp_path, Settings()).name == tmp_path.name
    assert not calls
    checkpoint = open_checkpoint(tmp_path, Settings(model="owner/model", revision="v1"))
    assert calls[0] == ("owner/model", "config.json", "v1")
    assert sorted(name for _, name, _ in calls[1:]) == list(METADATA_FILES)
    assert open_checkpoint(checkpoint, Settings(model="owner/other")) is checkpoint


@pytest.mark.parametrize(
    ("config", "family"),
    [
        ({"model_type": "gpt2"}, "text"),
        ({"model_type": "smolvlm", "vision_config": {"patch_size": 14}}, "smolvlm"),
        ({"model_type": "minicpmv", "version": 4}, "minicpm"),
        ({"model_type": "minicpmv", "version": 2.6}, "minicpm"),
    ],
)
def test_family_is_detected_from_config(tmp_path, config, family):
    assert detect_family(make_checkpoint(tmp_path, **config)).name == family


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "llava", "vision_config": {"patch_size": 14}}, "llava.*not supported"),
        ({"model_type": "t5", "is_encoder_decoder": True}, "t5.*not supported"),
        ({"model_type": "minicpmv", "version": "2.5"}, r"version 2\.5.*4\.5"),
        ({"model_type": "llama", "quantization_config": {"quant_method": "awq"}}, "awq.*load_bits"),
    ],
)
def test_unsupported_config_is_rejected(tmp_path, config, message):
    with pytest.raises(CheckpointError, match=message):
        detect_family(make_checkpoint(tmp_path, **config))


def test_every_family_has_a_tiny_checkpoint_and_declared_requirements():
    assert sorted(family.name for family in FAMILIES) == TINY_FAMILIES
    declared = {line.split(">")[0] for line in (ROOT / "requirements.txt").read_text().splitlines()}
    assert {name for family in FAMILIES for name in family.requirements} <= declared


def test_family_detection_and_tokenization_do_not_import_torch_or_transformers(tiny_checkpoint):
    script = (
        "import sys; from handlers.checkpoint import *\n"
        "from handlers.families import detect_family\n"
        "checkpoint = Checkpoint(sys.argv[1]); detect_family(checkpoint)\n"
        "load_tokenizer(checkpoint).apply_chat_template([])\n"
        "assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    directory, _ = tiny_checkpoint("text")
    run_python("-c", script, directory)
