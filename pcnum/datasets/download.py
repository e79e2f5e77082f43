"""Find a data set's files, and download and check those that are missing."""

import hashlib
import os
import sys
import zipfile
from pathlib import Path

from pcnum.circuit.files import StrPath, atomic
from pcnum.datasets.catalog import ARCHIVE, Entry

File = Path | zipfile.Path
TIMEOUT = (5, 30)  # seconds to connect, and seconds of silence after that


def md5(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()


def sha256(file: File) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()


def download_file(url: str, target: Path, published_md5: str) -> None:
    """Create `target` only if the download is whole and has the published md5.

    Raises ConnectionError if the server does not deliver, and ValueError if it delivers something else.
    """
    import pooch
    import requests

    downloader = pooch.HTTPDownloader(progressbar=sys.stderr.isatty(), chunk_size=1 << 16, timeout=TIMEOUT)
    with atomic(target) as temporary:
        try:
            downloader(url, temporary, None)
        except requests.exceptions.ChunkedEncodingError as error:
            raise ValueError(f"the download of {target.name} from {url} was cut off; nothing was kept") from error
        except requests.RequestException as error:
            reason = type(error).__name__ if error.response is None else f"HTTP {error.response.status_code}"
            raise ConnectionError(reason) from error
        if (found := md5(temporary)) != published_md5:
            raise ValueError(
                f"the download of {target.name} from {url} has md5 {found}, not the published {published_md5}. "
                "It may be an error page or cut off; nothing was kept"
            )


def fetch(url: str, target: Path, published_md5: str, download: bool, title: str, advice: str) -> Path:
    """Download a file that is missing. If it cannot be had, the error gives the reason, and then the `advice`."""
    if not download:
        raise FileNotFoundError(f"{title} was not found, and downloading is turned off. {advice}")
    try:
        download_file(url, target, published_md5)
    except ConnectionError as error:
        raise FileNotFoundError(f"{title} was not found, and the download failed ({error}). {advice}") from error
    return target


def locate(entry: Entry, root: StrPath | None, download: bool) -> tuple[list[File], bool]:
    """Return the entry's four files, and whether they lie in an archive that has the published md5."""
    folders, destination = search_folders(entry.folder, root)
    zipped = ARCHIVE in entry.downloads
    for folder in folders:
        if zipped and (folder / ARCHIVE).exists():
            return _members(entry, folder / ARCHIVE)
        places = [folder, folder / "gzip"] if zipped else [folder]
        for unpacked in places:
            if all((unpacked / name).exists() for name in entry.files):
                return [unpacked / name for name in entry.files], False

    # A broken link counts as present, so that no download replaces it.
    found = {name: f / name for f in reversed(folders) for name in entry.downloads if os.path.lexists(f / name)}
    for name, published_md5 in entry.downloads.items():
        if name not in found:
            advice = _advice(entry, found, folders)
            found[name] = fetch(entry.url + name, destination / name, published_md5, download, entry.title, advice)
    if zipped:
        return _members(entry, found[ARCHIVE])
    return [found[name] for name in entry.files], False


def search_folders(folder: str, root: StrPath | None) -> tuple[list[Path], Path]:
    """Return the folders to search, in order, and the one that takes downloads."""
    if root is not None:
        base = Path(root).expanduser()
        if base.is_file():
            raise ValueError(f"root must be a folder, and {base} is a file")
        return [base / folder, base], base / folder
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "pcnum" / folder
    data = os.environ.get("PCNUM_DATA")
    if data:
        return [Path(data).expanduser() / folder, cache], cache
    return [cache], cache


def _members(entry: Entry, path: Path) -> tuple[list[File], bool]:
    try:
        archive = zipfile.Path(path)
    except zipfile.BadZipFile as error:
        raise ValueError(
            f"{path} is not an intact zip archive. It may be an error page or a cut-off download: replace or remove it"
        ) from error
    for name in entry.files:
        if not (archive / "gzip" / name).exists():
            raise ValueError(f"{path} has no member gzip/{name}; the archive is published at {entry.url}{ARCHIVE}")
    return [archive / "gzip" / name for name in entry.files], md5(path) == entry.downloads[ARCHIVE]


def _advice(entry: Entry, found: dict[str, Path], folders: list[Path]) -> str:
    lines = [f"Put these files in {' or '.join(map(str, folders))}:"]
    lines += [f"  {name}, published at {entry.url}{name}" for name in entry.downloads if name not in found]
    if ARCHIVE in entry.downloads:
        lines.append(f"Its members {', '.join(entry.files)} can stand in for the archive.")
    return "\n".join(lines)
