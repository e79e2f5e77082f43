"""Download one file and check it."""

import hashlib
import sys
from pathlib import Path

from pcnum.io.files import atomic
from pcnum.io.idx import File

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
