"""Runs the CPU benchmarks, except the soak test. Arguments are passed to `benchmarks.serving`."""

import subprocess
import sys

BENCHMARKS_AFTER_SERVING = ("overhead", "speculation", "scaling", "families")


def run_benchmark(name: str, *arguments: str) -> None:
    print(f"\n## {name}", flush=True)
    if exit_code := subprocess.call([sys.executable, "-m", f"benchmarks.{name}", *arguments]):
        sys.exit(exit_code)


if __name__ == "__main__":
    run_benchmark("serving", *sys.argv[1:])
    if not {"-h", "--help"} & set(sys.argv):
        for name in BENCHMARKS_AFTER_SERVING:
            run_benchmark(name)
