"""Soak test of a server with a tiny model. Exits 1 on failure.

Mixed traffic comes first. Then a server that is limited to 8 GB gets requests at the default
limits: each kind separately, all kinds together, and SIGTERM during an upload.
"""

import json
import sys
import tempfile
from pathlib import Path

from benchmarks.inputs import Json
from benchmarks.report import make_parser, report_results, run_in_subprocess, save_results
from benchmarks.servers import exit_on_sigterm
from benchmarks.soak_limits import KINDS, run_limit_tests
from benchmarks.soak_mixed import run_mixed_test
from benchmarks.soak_scenarios import CONTEXT_TOKENS

MIXED = "mixed"


def build_checkpoint(directory: Path) -> Json:
    """Return the server's settings. Call it in a subprocess, because it imports torch."""
    from tests.tiny import common, smolvlm

    settings = smolvlm.build_checkpoint(directory)
    text_config = json.loads((directory / "config.json").read_text())["text_config"]
    text_config["max_position_embeddings"] = CONTEXT_TOKENS
    common.edit_json(directory, "config.json", text_config=text_config)
    return settings | {"dtype": "float32"}


def main() -> None:
    parser, all_kinds = make_parser("soak", __doc__), [MIXED, *KINDS]
    parser.add_argument("--kinds", nargs="+", choices=all_kinds, default=all_kinds)
    mixed = parser.add_argument_group("mixed traffic")
    mixed.add_argument("--requests", type=int, default=5000)
    mixed.add_argument("--concurrency", type=int, default=32)
    mixed.add_argument("--unique-requests", type=int, default=300, help="distinct valid bodies")
    mixed.add_argument("--kv-cache-tokens", type=int, default=2048)
    limits = parser.add_argument_group("requests at the limits")
    limits.add_argument("--seconds", type=float, default=5, help="until the clients disconnect")
    limits.add_argument("--watchdog", action="store_true", help="do not create a cgroup")
    options = parser.parse_args()
    exit_on_sigterm()
    options.output.parent.mkdir(parents=True, exist_ok=True)
    options.output.with_suffix(".log").write_bytes(b"")

    rows = []
    with tempfile.TemporaryDirectory() as directory:
        settings = run_in_subprocess(build_checkpoint, Path(directory))
        if MIXED in options.kinds:
            rows += run_mixed_test(directory, settings, options)
            report_results(rows, options)
        if kinds := [kind for kind in KINDS if kind in options.kinds]:
            limit_rows = run_limit_tests(kinds, directory, settings, options)
            report_results(limit_rows, options)
            rows += limit_rows
    save_results(rows, options)
    sys.exit(not all(row.get("passed", True) for row in rows))


if __name__ == "__main__":
    main()
