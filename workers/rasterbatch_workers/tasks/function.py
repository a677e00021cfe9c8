"""A user's function as a task: of one window, or of a dataset and its windows."""

import contextlib
import dataclasses
import sys
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

from rasterbatch_workers.core.errors import InputError, ObjectError, Reason
from rasterbatch_workers.core.units import TaskOutput
from rasterbatch_workers.core.windows import NO_WINDOW
from rasterbatch_workers.pixels.scene import GridMode, Scene
from rasterbatch_workers.pixels.selection import BandSelection
from rasterbatch_workers.storage.unit_io import Abandoned
from rasterbatch_workers.tasks import introspection
from rasterbatch_workers.tasks.base import TaskOptions, refuse_statistics
from rasterbatch_workers.tasks.progress import FrameLog
from rasterbatch_workers.tasks.revision import revision_of
from rasterbatch_workers.tasks.rows import Row, RowBatch, RowCollector, RowTask
from rasterbatch_workers.tasks.unit import OpenUnit, SceneWindows

_MAX_TRACEBACK_CHARACTERS = 8000


def function_task(stated: str | Callable[..., Any], options: TaskOptions) -> "FunctionTask":
    """Return the task that suits a function's parameters."""
    refuse_statistics(options)
    function = introspection.resolve(stated)
    if not introspection.takes_dataset(function):
        return FunctionTask(band_selection=options.band_selection, called=function)
    if replace(options.band_selection, assets=()) != BandSelection():
        raise InputError(
            "a function of (dataset, windows) reads for itself, so it cannot be combined with "
            "--bands, --expr, --where, --nodata, --scale, --offset or --raw"
        )
    return DatasetTask(band_selection=options.band_selection, called=function)


@dataclass(frozen=True, kw_only=True)
class FunctionTask(RowTask):
    """Calls a function with each `Window`."""

    called: Callable[..., Any]

    name: ClassVar = "function"
    grid_mode: ClassVar[GridMode] = "assets"
    labels: ClassVar = "attributes"

    @property
    def function(self) -> Callable[..., Any]:
        return self.called

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"task": introspection.name_of(self.called)}

    def revision(self) -> str:
        return revision_of(self.called)

    def compute(
        self, unit: OpenUnit, placed: Sequence[SceneWindows]
    ) -> tuple[RowBatch | None, list[bool]]:
        scene = placed[0].scene
        log = FrameLog(unit, placed[0])
        with unit.windows(placed[0], log.has_enough) as windows:
            for row, window in windows:
                has_data = bool((window.inside & ~window.pixels.mask).any())
                about = "" if window.id is None else f"window {window.id!r}: "
                log.add(row, self._call(scene.uri, about, window), has_data=has_data)
        return None, []

    def _call(self, uri: str, about: str, *arguments: Any) -> list[Row]:
        """Return the rows that the function gives; whatever it raises becomes a task error."""
        try:
            return _as_rows(self.called(*arguments))
        except Abandoned:
            raise
        except (Exception, SystemExit) as error:
            # The traceback starts in this method, which is of no interest to the user.
            frames = error.__traceback__ and error.__traceback__.tb_next
            text = "".join(traceback.format_exception(type(error), error, frames))
            detail = f"{about}{error!r:.300}\n{text[-_MAX_TRACEBACK_CHARACTERS:]}"
            raise ObjectError(uri, Reason.TASK_ERROR, detail) from None
        finally:
            _flush_unfinished_lines()


@dataclass(frozen=True, kw_only=True)
class DatasetTask(FunctionTask):
    """Calls a function once for each object, with its rasterio dataset and a list of `Frame`."""

    name: ClassVar = "dataset"
    grid_mode: ClassVar = "bands"

    @property
    def access(self) -> Literal["dataset"]:
        return "dataset"

    def place(self, unit: OpenUnit) -> tuple[list[SceneWindows], TaskOutput[Any]]:
        # The function reads stored values itself, so conflicting scales must not fail the unit.
        options = self.pixel_options._replace(band_selection=BandSelection(raw=True))
        return unit.place(options, self.row_cost)

    def row_cost(self, scenes: Sequence[Scene]) -> None:
        return None  # The function is promised all of an object's windows in one call.

    def compute(
        self, unit: OpenUnit, placed: Sequence[SceneWindows]
    ) -> tuple[RowBatch | None, list[bool]]:
        uri, described = placed[0].scene.uri, list(unit.frames(placed[0]))
        rows, row_of = RowCollector(uri), {frame.id: row for row, frame in described}
        frames = [frame for _, frame in described]
        for result in unit.gdal_raster.call_user_function(
            lambda dataset: self._call(uri, "", dataset, frames)
        ):
            if result.get("id") is not None and result["id"] not in row_of:
                detail = f"a row has the id {result['id']!r}, which none of its windows has"
                raise ObjectError(uri, Reason.TASK_ERROR, detail)
            rows.add(row_of.get(result.get("id"), NO_WINDOW), result)
        return rows.batch(), []


def _flush_unfinished_lines() -> None:
    """Write out what a function printed without a newline, before its process can be killed."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):  # It is absent or closed.
            stream.flush()


def _as_rows(result: Any) -> list[Row]:
    if result is None:
        return []
    if (row := _as_row(result)) is not None:
        return [row]
    items = result
    if hasattr(result, "to_pylist"):
        items = result.to_pylist()
    elif hasattr(result, "to_dicts"):
        items = result.to_dicts()
    elif hasattr(result, "columns") and hasattr(result, "to_dict"):
        items = result.to_dict("records")
    if isinstance(items, Iterable) and not isinstance(items, str | bytes):
        rows = [_as_row(item) for item in items]
        if None not in rows:
            return [row for row in rows if row is not None]
    raise TypeError(f"a task must return a dict, dicts, a table or None, not {result!r:.80}")


def _as_row(value: Any) -> Row | None:
    """Return a row as a new dict, since a function may reuse its own; None if it is not a row."""
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "_asdict"):
        return dict(value._asdict())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    return None
