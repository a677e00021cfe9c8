"""Finding the dataset of fields among the files of a zip archive."""

from collections import Counter
from pathlib import PurePosixPath

from rasterbatch.inputs import ogr, shapefiles
from rasterbatch.inputs.layers import choose_layer
from rasterbatch_workers.core.errors import InputError


def dataset_in(archive: dict[str, bytes], layer: str | None) -> tuple[ogr.Dataset, str | None]:
    """Return the wanted dataset, and the layer that is still to be chosen within it.

    Where there are several datasets, `layer` is the name of one, or has the form `dataset/layer`.
    """
    files = {PurePosixPath(name): data for name, data in archive.items()}
    mains = _main_files(list(files))
    if not mains:
        held = ", ".join(sorted(archive)[:10]) or "nothing"
        raise InputError(f"the zip archive holds {held}; unpack it and name the file of fields")
    if len(mains) == 1:
        return _dataset(files, *mains.values()), layer
    name, _, inner = (layer or "").rpartition("/")
    if name in mains and layer not in mains:
        return _dataset(files, mains[name]), inner
    return _dataset(files, mains[choose_layer(list(mains), layer)]), None


def _main_files(paths: list[PurePosixPath]) -> dict[str, PurePosixPath]:
    """Return each dataset's main file or folder by its stem, or by its path if stems repeat."""
    mains = {path for path in paths if path.suffix.lower() in ogr.EXTENSIONS}
    mains |= {path.parent for path in paths if path.suffix.lower() == ".gdbtable"}
    stems = Counter(path.stem for path in mains)
    return {path.stem if stems[path.stem] == 1 else str(path): path for path in sorted(mains)}


def _dataset(files: dict[PurePosixPath, bytes], main: PurePosixPath) -> ogr.Dataset:
    if main not in files:
        inside = {f".gdb/{p.name.lower()}": data for p, data in files.items() if p.parent == main}
        return ogr.Dataset(main.stem, inside)
    if not (extension := ogr.extension_of(files[main])):
        raise InputError(f"{main} in the zip archive is damaged; export it again")
    lower_case = {str(path).lower(): data for path, data in files.items()}
    beside = {ending: str(main.with_suffix(ending)).lower() for ending in shapefiles.COMPANIONS}
    companions = {ending: lower_case[name] for ending, name in beside.items() if name in lower_case}
    return ogr.Dataset(main.stem, {extension: files[main], **companions})
