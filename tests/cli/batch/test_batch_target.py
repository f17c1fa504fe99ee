"""Responses from different models are never mixed silently, and `--restart` erases none early."""

import shutil

import pytest

from tests.cli.batch.helpers import encode_requests, read_texts


@pytest.mark.parametrize("texts", ["abc", "abcd"])
@pytest.mark.parametrize(
    ("url_suffix", "model_id", "cause"),
    [
        ("", "second-model", 'served model changed from "first-model" to "second-model"'),
        ("/generate", "first-model", "model changed from"),
        ("/?temperature=2", "first-model", "URL query digest changed"),
    ],
)
def test_resume_with_another_endpoint_is_rejected(
    run_batch, endpoint, output_path, url_suffix, model_id, cause, texts
):
    run_batch(endpoint.url)
    endpoint.model_id, url = model_id, endpoint.url + url_suffix
    result = run_batch(url, data=encode_requests(texts))
    assert result.exit_code == 1 and cause in result.stderr
    assert len(endpoint.received_inputs) == 3

    assert run_batch(url, "--allow-mixed").exit_code == 0
    assert read_texts(output_path) == list(texts) and len(endpoint.received_inputs) == len(texts)


def test_model_of_a_starting_endpoint_is_checked_at_its_first_response(
    run_batch, endpoint, output_path
):
    run_batch(endpoint.url)
    endpoint.model_id = None
    endpoint.hooks["d"] = lambda: setattr(endpoint, "model_id", "second-model")
    result = run_batch(endpoint.url, data=encode_requests("abcd"))
    assert result.exit_code == 1 and "second-model" in result.stderr
    assert read_texts(output_path) == list("abc")


def test_url_credentials_are_not_stored(run_batch, endpoint, journal_path):
    assert run_batch(endpoint.url.replace("//", "//user:sesame@") + "?key=sesame").exit_code == 0
    assert "sesame" not in journal_path.read_text()


def test_resume_with_another_local_model_is_rejected(
    run_batch, tiny_checkpoint, tmp_path, monkeypatch
):
    directory = shutil.copytree(tiny_checkpoint("text")[0], tmp_path / "model")
    monkeypatch.setenv("HANDLERS_DEFAULT_PARAMETERS", '{"max_new_tokens": 2}')
    assert run_batch(directory).exit_code == 0
    assert run_batch(f"{directory}/", "--set", "max_running_sequences=2").exit_code == 0

    assert "dtype changed" in run_batch(directory, "--set", "dtype=bfloat16").stderr
    assert (
        "default_parameters changed"
        in run_batch(directory, "-s", 'default_parameters={"seed": 1}').stderr
    )
    assert "model changed" in run_batch(tiny_checkpoint("text")[0]).stderr
    weights_path = next(directory.glob("*.safetensors"))
    data = weights_path.read_bytes()
    weights_path.write_bytes(data[: len(data) // 2].ljust(len(data), b"\0"))
    result = run_batch(directory)
    assert result.exit_code == 1 and "checkpoint digest changed" in result.stderr


def test_resume_with_another_hub_commit_is_rejected(run_batch, monkeypatch, tmp_path):
    monkeypatch.setattr("handlers.cli.batch_target.LocalTarget.load_model", lambda self: None)
    monkeypatch.setattr("handlers.cli.batch_target.LocalTarget.send_request", lambda *_: [])
    commits = ["1" * 40, "2" * 40]
    monkeypatch.setattr(
        "huggingface_hub.hf_hub_download",
        lambda _, name, revision: tmp_path / commits.pop(0) / name,
    )
    assert run_batch("owner/model").exit_code == 0
    assert f'revision changed from "{"1" * 40}" to "{"2" * 40}"' in run_batch("owner/model").stderr


def test_deleting_the_output_starts_a_new_batch(run_batch, endpoint, output_path):
    run_batch(endpoint.url)
    run_batch(endpoint.url, data=encode_requests("a"))
    output_path.unlink()
    endpoint.model_id = "second-model"
    assert run_batch(endpoint.url, data=encode_requests("abc")).exit_code == 0
    assert len(endpoint.received_inputs) == 6


@pytest.mark.parametrize(("status", "exit_code"), [(401, 1), (503, 1), (504, 3), (422, 3)])
def test_restart_without_a_response_changes_no_file(
    run_batch, endpoint, output_path, journal_path, status, exit_code
):
    data = b"invalid\n" + encode_requests("abc")
    run_batch(endpoint.url, data=data)
    expected_contents = output_path.read_bytes(), journal_path.read_bytes()
    endpoint.statuses = [status] * 9
    result = run_batch(endpoint.url, "--restart", "--wait", 0)
    assert result.exit_code == exit_code and "is unchanged" in result.stderr
    assert (output_path.read_bytes(), journal_path.read_bytes()) == expected_contents


@pytest.mark.parametrize("status", [401, 500])
def test_restart_keeps_a_backup_until_every_request_succeeds(
    run_batch, endpoint, output_path, tmp_path, status
):
    run_batch(endpoint.url)
    previous_output, backup_path = output_path.read_bytes(), tmp_path / "responses.jsonl.restart-1"
    endpoint.model_id, endpoint.statuses = "second-model", [500, 200, status]
    result = run_batch(endpoint.url, "--restart", "--concurrency", 1)
    assert result.exit_code != 0 and str(backup_path) in result.stderr
    assert backup_path.read_bytes() == previous_output
    assert read_texts(output_path)[:2] == [None, "b"]
    endpoint.pop_received_inputs()

    assert run_batch(endpoint.url).exit_code == 0
    assert endpoint.pop_received_inputs() == ["a", "c"] and read_texts(output_path) == list("abc")
    assert not list(tmp_path.glob("*restart*"))
