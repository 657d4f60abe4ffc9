"""Atomic file writes, and protection of a user's files against being overwritten by a command."""

import csv
import errno
import hashlib
import io
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

#: In each output directory, one line for each file written: the command, the file's name and its SHA-256. Lines are
#: only appended, so concurrent commands need no lock, and an interrupted command invalidates no line.
MANIFEST_NAME = ".sb3-pendulum-outputs"
DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
#: A CSV cell that a spreadsheet would evaluate: it starts like a formula and is not a number.
_FORMULA_PATTERN = re.compile(r"(?![-+][\d.]+(e[-+]?\d+)?\Z)\s*[-+=@]", re.IGNORECASE)


@dataclass(frozen=True)
class Outputs:
    """The files that a command writes as one set.

    A command replaces only a file that it wrote itself and that is unedited, unless `overwrite` is set.

    Attributes:
        command: The command's name.
        paths: The files to write or remove.
        overwrite: Replace any file. A symbolic link is replaced itself, and its target is kept.
        inputs: The files that the command reads. They are protected even if the command wrote them.
    """

    command: str
    paths: Sequence[Path]
    overwrite: bool = False
    inputs: Sequence[Path] = ()

    def check(self) -> None:
        """Raise unless all of `paths` may and can be written. Call it before any long computation."""
        # Case is ignored, as the file systems of Windows and macOS do.
        keys = [(path.parent.resolve(), path.name.casefold()) for path in self.paths]
        for path, key in zip(self.paths, keys, strict=True):
            if keys.count(key) > 1:
                raise ValueError(f"two outputs have the path {path}: give one of them another name")
            _check_writable(path)
        if self.overwrite:
            return
        existing_paths = [path for path in self.paths if path.exists(follow_symlinks=False)]
        protected_paths = [path for path in existing_paths if not is_unedited(path, self.command)]
        if protected_paths:
            raise FileExistsError(
                f"{self.command} would replace files that it has no record of writing, or that were edited since: "
                f"{', '.join(map(str, protected_paths))}. Move them, or add --overwrite"
            )
        for path in existing_paths:
            if any(path.samefile(input_path) for input_path in self.inputs):
                raise FileExistsError(f"{path} is also an input: choose another --out, or add --overwrite")

    @contextmanager
    def stage(self) -> Iterator[dict[Path, Path]]:
        """Yield a temporary path of the same name for each of `paths`, and then rename them all.

        No file changes until all are on disk. A path whose temporary file was not written is removed.
        """
        self.check()
        with _describe_disk_full(self.paths), ExitStack() as stack:
            staging_directories = {}
            for directory in {path.parent for path in self.paths}:
                directory.mkdir(parents=True, exist_ok=True)
                staging_directories[directory] = stack.enter_context(
                    TemporaryDirectory(".partial", f".{self.command}-", directory)
                )
            staged_paths = {path: Path(staging_directories[path.parent], path.name) for path in self.paths}
            yield staged_paths
            self.check()
            written_paths = [path for path in self.paths if staged_paths[path].exists()]
            for path in written_paths:
                _sync_file(staged_paths[path])
            for path in written_paths:
                record_output(path, self.command, staged_paths[path])
            for path in self.paths:
                if path not in written_paths:
                    path.unlink(missing_ok=True)
            for path in written_paths:
                staged_paths[path].replace(path)


def write_output(command: str, path: Path, write: Callable[..., object], *arguments: object) -> None:
    """Call `write(*arguments, temporary_path)` and move the result to `path`, as an output of `command`."""
    with Outputs(command, [path]).stage() as staged_paths:
        write(*arguments, staged_paths[path])


def is_unedited(path: Path, command: str) -> bool:
    """Return whether `path` is a regular file with contents that `command` wrote there."""
    manifest = path.with_name(MANIFEST_NAME)
    if path.is_symlink() or not path.is_file() or not manifest.is_file():
        return False
    lines = manifest.read_text(encoding="ascii", errors="replace").splitlines()
    prefix = _format_manifest_key(path, command)
    digests = {line.removeprefix(prefix) for line in lines if line.startswith(prefix)}
    return bool(digests) and _compute_sha256(path) in digests


def record_output(path: Path, command: str, contents_path: Path) -> None:
    """Record in the manifest that `command` writes the contents of `contents_path` to `path`."""
    with path.with_name(MANIFEST_NAME).open("a", encoding="ascii") as manifest:
        # The line break comes first, to terminate a line that a full disk has truncated.
        manifest.write(f"\n{_format_manifest_key(path, command)}{_compute_sha256(contents_path)}")
        manifest.flush()
        os.fsync(manifest.fileno())


def list_staging_directories(directory: Path, command: str) -> list[Path]:
    """Return the temporary directories of `Outputs.stage`. Only a killed process leaves one behind."""
    return list(directory.glob(f".{command}-*.partial"))


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path with the same suffix. Once it is written and on disk, it replaces `path`."""
    _check_writable(path)
    temporary_path = path.with_name(f".{path.stem}.partial{path.suffix}")
    try:
        with _describe_disk_full([path]):
            path.parent.mkdir(parents=True, exist_ok=True)
            yield temporary_path
            _sync_file(temporary_path)
            temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_bytes(path: Path, data: bytes) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(data)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def format_csv(rows: Iterable[Iterable[object]]) -> str:
    """Return `rows` as CSV. Text that a spreadsheet would evaluate as a formula gets a leading apostrophe."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    for row in rows:
        writer.writerow(f"'{cell}" if isinstance(cell, str) and _FORMULA_PATTERN.match(cell) else cell for cell in row)
    return text.getvalue()


def _check_writable(path: Path) -> None:
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a directory: give the name of a file")
    if path.exists() and not path.is_file():
        raise OSError(f"{path} is not a regular file: give the name of one")
    ancestor = next(parent for parent in path.absolute().parents if parent.exists(follow_symlinks=False))
    if not ancestor.is_dir():
        raise NotADirectoryError(f"cannot write {path}: {ancestor} is not a directory")
    if not os.access(ancestor, os.W_OK):
        raise PermissionError(f"cannot write {path}: {ancestor} is read-only")
    if path.is_file() and not path.is_symlink():
        try:
            path.open("rb+").close()
        except PermissionError:
            raise PermissionError(f"cannot write {path}: it is read-only, or open in another program") from None


@contextmanager
def _describe_disk_full(paths: Sequence[Path]) -> Iterator[None]:
    """Re-raise a disk-full error with `paths` in its message, in place of a temporary file's name."""
    try:
        yield
    except OSError as error:
        if error.errno not in DISK_FULL_ERRNOS:
            raise
        message = f"cannot write {', '.join(map(str, paths))}: {os.strerror(error.errno)}"
        raise OSError(error.errno, message) from None


def _format_manifest_key(path: Path, command: str) -> str:
    return f"{command} {json.dumps(path.name)} "


def _compute_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _sync_file(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())
