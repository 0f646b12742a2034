"""Time latentia against its peers, and print the speedups as Markdown."""

import argparse
import importlib
import os
import sys
from pathlib import Path

# These variables restrict OpenBLAS to an older processor's kernels, which would slow the peers.
OPENBLAS_OVERRIDES = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")
LEADING_SUITES = ("hmm", "grid", "threads", "search", "emissions", "variants", "kalman")  # The others follow by name.
ALL_SUITES = sorted(path.stem.removeprefix("bench_") for path in Path(__file__).parent.glob("bench_*.py"))
SUITES = list(dict.fromkeys((*LEADING_SUITES, *ALL_SUITES)))
PERFORMANCE_PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
RESULTS_HEADING = "\n## Results\n\n"  # The page's last section.


def write_results(lines):
    introduction, _ = PERFORMANCE_PAGE.read_text(encoding="utf-8").split(RESULTS_HEADING)
    PERFORMANCE_PAGE.write_text(introduction + RESULTS_HEADING + "\n".join(lines) + "\n", encoding="utf-8")


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", choices=SUITES, help="any of %(choices)s; default: all")
    parser.add_argument("--only", default="", metavar="REGEX", help="run the cases whose group and name match")
    parser.add_argument("--alone", action="store_true", help="time latentia without its peers")
    parser.add_argument("--scale", type=float, default=1.0, help="multiply large input sizes by this, as a smoke test")
    parser.add_argument("--write", action="store_true", help="replace the results in docs/performance.md")
    options = parser.parse_args()
    if options.write and (options.suites or options.only or options.alone or options.scale != 1):
        parser.error("--write records one complete run, so it takes no other argument")
    if not 0 < options.scale <= 1:
        parser.error(f"--scale must be above 0 and at most 1; got {options.scale}")
    if any(name in os.environ for name in OPENBLAS_OVERRIDES):
        environment = {name: value for name, value in os.environ.items() if name not in OPENBLAS_OVERRIDES}
        os.execve(sys.executable, [sys.executable, "-m", "benchmarks", *sys.argv[1:]], environment)

    # Imported here because OpenBLAS reads its variables when NumPy is loaded.
    from benchmarks.harness import Runner, describe_machine

    runner = Runner(options.only, include_peers=not options.alone, scale=options.scale)
    runner.print_line(describe_machine())
    if options.scale < 1:
        print(f"\nSmoke test: inputs are scaled by {options.scale}, so case names overstate their sizes.")
    for suite in options.suites or SUITES:
        importlib.import_module(f"benchmarks.bench_{suite}").run_suite(runner)
        runner.close_table()
    runner.print_missing_peers()
    if options.write:
        write_results(runner.lines)


if __name__ == "__main__":
    main()
