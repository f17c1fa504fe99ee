"""A rerun sends exactly the requests that have no valid record."""

import shutil
from itertools import count
from pathlib import Path
from stat import S_IMODE

import pytest

from tests.cli.batch.helpers import encode_requests, read_records, read_texts

# Written by version 0.1.0, against an endpoint that returned 504 and 422 for one request each.
RELEASE_DIRECTORY = Path(__file__).with_name("release_0.1.0")


@pytest.mark.parametrize(
    ("texts", "expected_inputs"),
    [
        ("abc", ""),
        ("aXc", "X"),
        ("cab", ""),
        ("XabYc", "XY"),
        ("ac", ""),
        ("abcX", "X"),
        ("aabc", "a"),
    ],
)
def test_edited_input_sends_only_new_lines(
    run_batch, endpoint, output_path, texts, expected_inputs
):
    run_batch(endpoint.url)
    endpoint.pop_received_inputs()
    result = run_batch(endpoint.url, data=encode_requests(texts))
    assert result.exit_code == 0 and f"{len(texts)} succeeded and 0 failed" in result.stderr
    assert endpoint.pop_received_inputs() == list(expected_inputs)
    assert read_texts(output_path) == list(texts)


def test_response_to_deleted_line_is_kept_until_the_line_returns(
    run_batch, endpoint, output_path, journal_path
):
    run_batch(endpoint.url)
    for texts in ("b", "bX"):
        result = run_batch(endpoint.url, data=encode_requests(texts))
        assert "2 responses match no input line" in result.stderr
    assert run_batch(endpoint.url, data=encode_requests("abcX")).exit_code == 0
    assert read_texts(output_path) == list("abcX") and len(endpoint.received_inputs) == 4
    assert b"generated_text" not in journal_path.read_bytes()


def test_duplicate_lines_keep_their_own_responses(run_batch, endpoint, output_path):
    sample_numbers = count()
    endpoint.hooks["a"] = lambda: (200, [{"generated_text": str(next(sample_numbers))}])
    endpoint.statuses = [200, 500]
    run_batch(endpoint.url, "--concurrency", 1, data=encode_requests("aaa"))
    assert read_texts(output_path) == ["0", None, "1"]
    run_batch(endpoint.url, data=encode_requests("baaa"))
    assert read_texts(output_path) == ["b", "0", "2", "1"]
    output_path.write_bytes(output_path.read_bytes().replace(b'"0"}]}', b""))
    run_batch(endpoint.url)
    assert read_texts(output_path) == ["b", "3", "2", "1"]


def test_corrected_line_is_sent_and_error_line_numbers_are_updated(
    run_batch, endpoint, output_path
):
    run_batch(endpoint.url, data=b'{"inputs": "a"\n{"inputs": "b"}\n[]')
    result = run_batch(endpoint.url, data=b'{"inputs": "a"}\n{"inputs": "b"}\n\n[]')
    assert result.exit_code == 3 and "2 succeeded and 1 failed" in result.stderr
    assert endpoint.received_inputs == ["b", "a"]
    assert [record.get("line") for record in read_records(output_path)] == [None, None, 4]


@pytest.mark.parametrize(
    ("status", "message", "is_transient"),
    [
        *((status, "failure", True) for status in (408, 409, 424, 500, 504, 524)),
        *((status, "inputs: invalid", False) for status in (400, 413, 422)),
        (422, "inputs[0]: could not fetch the URL: the connection failed", True),
        (400, "out of memory; send less media or a shorter prompt", True),
    ],
)
def test_rerun_retries_only_transient_failures(
    run_batch, endpoint, output_path, status, message, is_transient
):
    endpoint.hooks["b"] = lambda: (status, {"error": message})
    result = run_batch(endpoint.url)
    assert result.exit_code == 3 and ("a rerun retries them" in result.stderr) == is_transient
    assert list(read_records(output_path)[1].items())[1:] == [("error", message), ("line", 2)]
    endpoint.hooks.clear()
    endpoint.pop_received_inputs()

    for _ in range(2):
        assert run_batch(endpoint.url).exit_code == (0 if is_transient else 3)
    assert endpoint.received_inputs == (["b"] if is_transient else [])
    assert read_texts(output_path) == ["a", "b" if is_transient else None, "c"]


def test_rejection_is_retried_after_a_limit_changes(run_batch, endpoint, monkeypatch):
    monkeypatch.setenv("HANDLERS_MAX_JSON_DEPTH", "2")
    assert run_batch(endpoint.url, data=b'{"inputs": "a", "id": [[[[1]]]]}').exit_code == 3
    monkeypatch.delenv("HANDLERS_MAX_JSON_DEPTH")
    assert run_batch(endpoint.url).exit_code == 0


@pytest.mark.parametrize(
    ("modify_lines", "expected_inputs"),
    [
        pytest.param(lambda a, b, c: a, "bc", id="missing lines"),
        pytest.param(lambda a, b, c: a[:5], "abc", id="partial first line"),
        pytest.param(lambda a, b, c: a + b[:40], "bc", id="partial last line"),
        pytest.param(lambda a, b, c: a + b[:-1], "c", id="no final newline"),
        pytest.param(lambda a, b, c: a + b[:40] + b"\n" + c, "b", id="truncated middle line"),
        pytest.param(lambda a, b, c: a + b[9:] + c, "b", id="missing line start"),
        pytest.param(lambda a, b, c: a + b[:40] + c, "bc", id="joined lines"),
        pytest.param(lambda a, b, c: a + b + c + b"\n", "", id="blank last line"),
        pytest.param(lambda a, b, c: a + b"\n" + b + b" \n", "c", id="blank lines"),
        pytest.param(lambda a, b, c: a + bytes(64), "bc", id="NUL bytes"),
        pytest.param(lambda a, b, c: c + a, "b", id="reordered"),
        pytest.param(lambda a, b, c: a + a + b + b + c + c, "", id="repeated lines"),
        pytest.param(lambda a, b, c: b"\xef\xbb\xbf" + b[:-1] + b"\r\n", "ac", id="BOM and CRLF"),
    ],
)
def test_modified_output_is_repaired(
    run_batch, endpoint, output_path, modify_lines, expected_inputs
):
    run_batch(endpoint.url)
    expected_output = output_path.read_bytes()
    output_path.write_bytes(modify_lines(*expected_output.splitlines(keepends=True)))
    endpoint.pop_received_inputs()

    result = run_batch(endpoint.url)
    assert result.exit_code == 0 and "3 succeeded and 0 failed" in result.stderr
    assert endpoint.pop_received_inputs() == list(expected_inputs)
    assert output_path.read_bytes() == expected_output


def test_unrelated_output_is_rejected(run_batch, endpoint, output_path):
    run_batch(endpoint.url, data=encode_requests(["other"]))
    for content in (output_path.read_bytes(), b"my notes", b'{"inputs": "a"}\n'):
        output_path.write_bytes(content)
        result = run_batch(endpoint.url, data=encode_requests("abc"))
        assert result.exit_code == 1 and "--restart" in result.stderr
        assert output_path.read_bytes() == content


@pytest.mark.parametrize("content", [b"my notes", b'{"version": 2, "target": null}\n'])
def test_unrelated_journal_is_rejected(run_batch, endpoint, journal_path, content):
    journal_path.write_bytes(content)
    result = run_batch(endpoint.url)
    assert result.exit_code == 1 and "not a version 1 batch journal" in result.stderr
    assert journal_path.read_bytes() == content


@pytest.mark.parametrize(("name", "missing_inputs"), [("finished", []), ("interrupted", ["last"])])
def test_release_output_resumes(run_batch, endpoint, output_path, name, missing_inputs):
    shutil.copy(RELEASE_DIRECTORY / f"{name}.jsonl", output_path)
    endpoint.hooks["invalid"] = lambda: (422, {"error": "inputs: rejected"})

    result = run_batch(endpoint.url, data=(RELEASE_DIRECTORY / "requests.jsonl").read_bytes())
    assert result.exit_code == 3 and "5 succeeded and 2 failed" in result.stderr
    assert "No journal records which model" in result.stderr
    # The release did not store whether an error is permanent, so each one is retried once.
    assert endpoint.pop_received_inputs() == ["gateway", "invalid", *missing_inputs]
    expected_records = read_records(RELEASE_DIRECTORY / "finished.jsonl")
    del expected_records[1]["error"], expected_records[1]["line"]
    expected_records[1]["reply"] = [{"generated_text": "gateway"}]
    assert read_records(output_path) == expected_records
    assert run_batch(endpoint.url).exit_code == 3 and not endpoint.received_inputs


def test_replacement_preserves_symlink_and_permissions(run_batch, endpoint, output_path, tmp_path):
    real_path = tmp_path / "private.jsonl"
    real_path.touch(0o600)
    output_path.symlink_to(real_path)
    for texts, options in [("abc", []), ("cb", []), ("cb", ["--restart"])]:
        run_batch(endpoint.url, *options, data=encode_requests(texts))
        assert output_path.is_symlink() and read_texts(real_path) == list(texts)
        assert {S_IMODE(path.stat().st_mode) for path in tmp_path.glob("private*")} == {0o600}
