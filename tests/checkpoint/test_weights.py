import pytest
import torch
from torch import nn

from handlers import CheckpointError
from handlers.checkpoint import Checkpoint, Weights
from tests.tiny import common

SHAPES = {"a.weight": (3, 2), "a.bias": (3,), "b.weight": (3, 2), "b.bias": (3,)}
TENSORS = common.make_random_tensors(SHAPES)


def write_pickles(directory, **options):
    files = {name: f"pytorch_model-{name[0]}.bin" for name in TENSORS}
    for file in set(files.values()):
        shard = {name: tensor for name, tensor in TENSORS.items() if files[name] == file}
        torch.save(shard, directory / file, **options)
    common.write_json(directory, "pytorch_model.bin.index.json", {"weight_map": files})


@pytest.fixture
def weights(tmp_path):
    common.write_weights(tmp_path, TENSORS)
    return Checkpoint(tmp_path).open_weights()


@pytest.mark.parametrize(
    "write_files",
    [
        lambda directory: common.write_weights(directory, TENSORS),
        lambda directory: common.write_weights(directory, TENSORS, num_shards=3),
        write_pickles,
    ],
    ids=["safetensors", "shards", "pickles"],
)
def test_each_format_loads_tensors_that_are_safe_to_mutate(tmp_path, write_files):
    write_files(tmp_path)
    weights = Checkpoint(tmp_path).open_weights()
    assert sorted(weights.get_names()) == sorted(SHAPES)
    for name, shape in SHAPES.items():
        assert weights.get_shape(name) == shape
        weights.get_tensor(name, shape).zero_()
        assert torch.equal(weights.get_tensor(name), TENSORS[name])
    weights.check_all_loaded()


def test_views_share_unused_keys_and_errors_use_checkpoint_names(weights):
    view = weights.with_prefix("a.").with_renamed_keys(str.upper)
    view.get_tensor("WEIGHT")
    with pytest.raises(CheckpointError, match=r"a\.bias has shape \[3\].*\[4\]"):
        view.get_tensor("BIAS", (4,))
    with pytest.raises(CheckpointError, match=r"a\.gamma is missing"):
        weights.with_prefix("a.").get_tensor("gamma")
    weights.ignore_tensors(r"^b\.")
    with pytest.raises(CheckpointError, match=r"unexpected tensors in the checkpoint: a\.bias$"):
        weights.check_all_loaded()


def test_transform_applies_to_alias_and_may_change_shape(weights):
    transformed = weights.with_alias("c", "a.bias").with_transform(
        lambda name, x: x[:1] if name == "c" else x
    )
    assert torch.equal(transformed.get_tensor("c", (1,)), TENSORS["a.bias"][:1])
    assert torch.equal(transformed.get_tensor("a.bias"), TENSORS["a.bias"])


def test_load_module_fuses_casts_and_freezes(weights):
    module = nn.ModuleDict({"fused": nn.Linear(2, 6, device="meta")})
    weights.load_module(module, "cpu", torch.float64, {"fused": ["b", "a"]})
    weights.check_all_loaded()
    expected = torch.cat([TENSORS["b.weight"], TENSORS["a.weight"]]).double()
    torch.testing.assert_close(module["fused"].weight, expected, rtol=0, atol=0)
    assert not module.training and not module["fused"].weight.requires_grad


def test_from_shapes_loads_a_meta_module():
    weights = Weights.from_shapes(SHAPES)
    module = weights.with_prefix("a.").load_module(nn.Linear(2, 3), "meta", torch.bfloat16)
    assert module.weight.is_meta
    with pytest.raises(CheckpointError, match=r"b\.bias, b\.weight"):
        weights.check_all_loaded()


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_git_lfs_pointer_is_reported(tmp_path, name):
    (tmp_path / name).write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(CheckpointError, match=f"{name}.*LFS"):
        Checkpoint(tmp_path).open_weights()


def test_pickle_with_callable_is_rejected(tmp_path):
    class CreatesDirectory:
        def __reduce__(self):
            return (tmp_path / "ran").mkdir, ()

    torch.save({"weight": CreatesDirectory()}, tmp_path / "pytorch_model.bin")
    with pytest.raises(CheckpointError, match="not a valid tensor file"):
        Checkpoint(tmp_path).open_weights()
    assert not (tmp_path / "ran").exists()


def test_legacy_pickle_format_is_rejected(tmp_path):
    write_pickles(tmp_path, _use_new_zipfile_serialization=False)
    with pytest.raises(CheckpointError, match=r"pytorch_model-a\.bin.*before torch 1\.6"):
        Checkpoint(tmp_path).open_weights()


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_torchscript_archive_is_rejected_without_execution(tmp_path, capfd):
    class PrintsWhenLoaded(nn.Module):
        @torch.jit.export
        def __getstate__(self) -> bool:
            return self.training

        @torch.jit.export
        def __setstate__(self, state: bool) -> None:
            print("it ran")
            self.training = state

    torch.jit.script(PrintsWhenLoaded()).save(tmp_path / "pytorch_model.bin")
    with pytest.raises(CheckpointError) as exc_info:
        Checkpoint(tmp_path).open_weights()
    assert "it ran" not in capfd.readouterr().out
    assert "TorchScript" in str(exc_info.value)


def test_missing_shard_is_reported(tmp_path):
    common.write_weights(tmp_path, TENSORS, num_shards=2)
    (tmp_path / "model-1.safetensors").unlink()
    with pytest.raises(CheckpointError, match=r"model-1\.safetensors"):
        Checkpoint(tmp_path).open_weights()
