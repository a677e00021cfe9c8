"""Several programs doing one job, timed in turn."""

import shutil
import statistics
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path

from tests.benchmarks.agreement import Disagreement
from tests.benchmarks.archive import Archive
from tests.benchmarks.measurement import SECONDS, Figures, RunFailed, measure

OUT = "{out}"
"""In a command, stands for a path that does not exist yet and is the contender's own."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Setup:
    """What the command line tells every suite."""

    archive: Archive
    scratch: Path
    scale: float
    latency_ms: float
    workloads: Sequence[str]
    rasterstats: bool

    def scaled(self, count: float, *, least: int = 2) -> int:
        return max(round(count * self.scale), least)

    def wanted(self, workloads: Iterable[str]) -> list[str]:
        return [name for name in workloads if not self.workloads or name in self.workloads]


@dataclass(frozen=True, slots=True)
class Contender:
    name: str
    command: Sequence[str]
    is_peer: bool = False
    once: bool = False
    """Whether to leave it out of the repeats."""
    preparation: Sequence[str] = ()
    """A command to run first, whose time is reported apart."""

    def command_for(self, out: Path) -> list[str]:
        return [word.replace(OUT, str(out)) for word in self.command]


@dataclass(frozen=True, slots=True, kw_only=True)
class Contest:
    title: str
    contenders: Sequence[Contender]
    endpoint: str | None = None
    ca_bundle: Path | None = None
    watch: Callable[[], AbstractContextManager[Figures]] = lambda: nullcontext({})
    """Wraps each run, and afterwards holds what the server saw of it."""
    check: Callable[[Mapping[str, Path]], str] | None = None
    """Given each contender's output, says what it compared or raises Disagreement."""
    repeat: int = 1

    @property
    def env(self) -> dict[str, str]:
        values = {"AWS_ENDPOINT_URL": self.endpoint, "AWS_CA_BUNDLE": self.ca_bundle}
        return {name: str(value) for name, value in values.items() if value}


@dataclass(slots=True)
class Outcome:
    title: str
    peers: list[str]
    runs: dict[str, list[Figures]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    problems: dict[str, str] = field(default_factory=dict)

    def medians(self) -> dict[str, Figures]:
        return {
            name: {column: statistics.median(run[column] for run in runs) for column in runs[0]}
            for name, runs in self.runs.items()
        }


def hold(contest: Contest, scratch: Path) -> Outcome:
    """Run the contenders in rounds, so that a noisy moment does not fall on just one of them."""
    outcome = Outcome(contest.title, [c.name for c in contest.contenders if c.is_peer])
    outputs = {}
    for round_number in range(contest.repeat):
        for contender in contest.contenders:
            name = contender.name
            if name in outcome.problems or (contender.once and round_number):
                continue
            out = scratch / "outputs" / f"{name}-{round_number}"
            out.parent.mkdir(exist_ok=True)
            try:
                if contender.preparation and not round_number:
                    outcome.notes.append(_prepare(contest, contender))
                figures = _run(contest, contender.command_for(out))
            except RunFailed as error:
                outcome.problems[name] = str(error)
            else:
                outcome.runs.setdefault(name, []).append(figures)
                outputs[name] = out
                print(f"  {name}: {figures[SECONDS]:.2f} s", file=sys.stderr)
    try:
        if contest.check and outputs:
            outcome.notes.append(contest.check(outputs))
    except Disagreement as error:
        outcome.problems["results"] = str(error)
    shutil.rmtree(scratch / "outputs")
    return outcome


def _run(contest: Contest, command: Sequence[str]) -> Figures:
    with contest.watch() as seen:
        figures = measure(command, contest.env)
    return figures | seen


def _prepare(contest: Contest, contender: Contender) -> str:
    figures = _run(contest, contender.preparation)
    return (
        f"Not counted for {contender.name}: {figures[SECONDS]:.1f} s and "
        f"{figures.get('GET', 0):,} GETs of preparation."
    )
