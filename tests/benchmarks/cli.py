"""Time rasterbatch beside other tools, on loopback servers, and print Markdown tables."""

import argparse
import os
import shlex
import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from tests.benchmarks import report
from tests.benchmarks.archive import Archive
from tests.benchmarks.contest import Contest, Outcome, Setup, hold
from tests.benchmarks.measurement import REPOSITORY, measure
from tests.benchmarks.suites import SUITES


def main() -> int:
    """Return 1 if a contender failed or results disagreed, else 0."""
    options = _parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the servers are stopped.
    work_dir = options.work_dir.resolve()
    work_dir.mkdir(parents=True, exist_ok=True)
    outcomes: list[Outcome] = []
    with (
        tempfile.TemporaryDirectory(dir=work_dir, prefix="scratch-") as scratch,
        closing(_contests(options, work_dir, Path(scratch))) as contests,
    ):
        print(", ".join(f"{name} {value}" for name, value in report.machine().items()), end="\n\n")
        for contest in contests:
            print(contest.title, file=sys.stderr)
            if options.print_command:
                _offer(contest, Path(scratch))
            elif not options.generate:
                outcomes.append(hold(contest, Path(scratch)))
                print(report.markdown(outcomes[-1]), flush=True)
                if options.json:
                    report.save_json(options.json, vars(options), outcomes)
    return int(any(outcome.problems for outcome in outcomes))


def _parse_arguments() -> argparse.Namespace:
    suites = "\n".join(f"  {name:12} {suite.__doc__}" for name, suite in SUITES.items())
    parser = argparse.ArgumentParser(
        prog="python -m tests.benchmarks",
        description=__doc__,
        epilog=f"suites:\n{suites}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("suites", nargs="*", metavar="suite", help="default: all")
    add("--scale", type=float, default=1.0, help="multiplies the number of objects")
    add("--repeat", type=int, help="runs per contender; default: 3 for reading, mostly 1 elsewhere")
    add("--latency-ms", type=float, default=30.0, help="where a suite does not set its own")
    default_folder = Path(tempfile.gettempdir(), "rasterbatch-benchmarks")
    add("--work-dir", type=Path, default=default_folder, help="keeps 2.4 GB of generated data")
    add("--workload", action="append", default=[], help="only this one, as named in the titles")
    add("--contender", action="append", default=[], help="only this one, as named in the tables")
    add("--rasterstats", action="store_true", help="add this slow peer to the fields workload")
    add("--json", type=Path, metavar="FILE", help="also save every run's figures")
    add("--generate", action="store_true", help="make the data and time nothing")
    add("--print-command", action="store_true", help="print commands and keep their server up")
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"there is no suite called {min(unknown)}; choose from {', '.join(SUITES)}")
    if options.scale <= 0 or (options.repeat is not None and options.repeat < 1):
        parser.error("--scale and --repeat must be positive")
    return options


def _contests(options: argparse.Namespace, work_dir: Path, scratch: Path) -> Iterator[Contest]:
    """Yield the chosen contests; each one's servers run until the next is asked for."""
    setup = Setup(
        archive=Archive(work_dir),
        scratch=scratch,
        scale=options.scale,
        latency_ms=options.latency_ms,
        workloads=options.workload,
        rasterstats=options.rasterstats,
    )
    found = False
    for suite in options.suites or SUITES:
        with closing(SUITES[suite](setup)) as contests:
            for contest in contests:
                names = options.contender
                if chosen := [c for c in contest.contenders if not names or c.name in names]:
                    found = True
                    yield replace(
                        contest, contenders=chosen, repeat=options.repeat or contest.repeat
                    )
    if not found:
        raise SystemExit("nothing in these suites matches --workload and --contender")


def _offer(contest: Contest, scratch: Path) -> None:
    """Print commands that can be run under a profiler, and wait while that is done."""
    prefixes = ("AWS_", "AZURE_", "BOTO_", "CPL_", "GS_", "PROJ_NETWORK")
    settings = scratch / "environment.sh"
    settings.write_text(
        "".join(
            f"export {name}={shlex.quote(value)}\n"
            for name, value in (os.environ | contest.env).items()
            if name.startswith(prefixes)
        )
    )
    print(f"cd {shlex.quote(str(REPOSITORY))} && . {shlex.quote(str(settings))}")
    for contender in contest.contenders:
        if contender.preparation:
            measure(contender.preparation, contest.env)
        out = Path(tempfile.mkdtemp(dir=scratch), "out")
        print(f"# {contender.name}\nrm -rf {shlex.quote(str(out))}")
        print(shlex.join(contender.command_for(out)), flush=True)
    print("The server stays up until Enter is pressed.", file=sys.stderr)
    sys.stdin.readline()
