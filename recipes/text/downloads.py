"""Downloading a public file: once, however many processes want it, and whole or not at all."""

import hashlib
import http.client
import os
import shutil
import time
import urllib.error
import urllib.request
from pathlib import Path

import filelock

from reprotrain import ReprotrainError
from reprotrain.log import log

PAUSES = (1, 5)  # seconds before each further attempt


def download(url: str, sha256: str, path: Path, by_hand: str) -> Path:
    """`by_hand` says where the user could put the file instead."""
    if _is_whole(path, sha256):
        return path
    partial = path.with_name(f".{path.name}.partial")  # one name, so a kill leaves none for good
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(path.parent.with_name(f".{path.parent.name}.lock")):
            if not _is_whole(path, sha256):  # else another process has fetched it meanwhile
                try:
                    _with_retries(url, partial)
                    check(partial, sha256, url)
                    os.replace(partial, path)
                finally:
                    partial.unlink(missing_ok=True)
    except (OSError, http.client.HTTPException) as error:
        raise ReprotrainError(
            f"Could not download {url} to {path.parent}: {error}. Fetch it some other way, save it "
            f"as {by_hand}, and set REPROTRAIN_DATA=FOLDER."
        ) from None
    return path


def check(path: Path, expected: str, origin: str) -> None:
    if (found := _sha256(path)) != expected:
        raise ReprotrainError(
            f"{origin} is not the published file: its SHA-256 is {found}, not {expected}. "
            "Fetch it again, or name it as a file of your own with data.train."
        )


def _with_retries(url: str, path: Path) -> None:
    log.info(f"Downloading {url}")
    for pause in PAUSES:
        try:
            return _copy(url, path)
        except (OSError, http.client.HTTPException) as error:
            if isinstance(error, urllib.error.HTTPError) and error.code < 500 and error.code != 429:
                raise
            log.warning(f"{error}. Trying again.")
            time.sleep(pause)
    _copy(url, path)


def _copy(url: str, path: Path) -> None:
    with urllib.request.urlopen(url, timeout=30) as reply, open(path, "wb") as file:
        shutil.copyfileobj(reply, file)
        if missing := getattr(reply, "length", None):  # reading by blocks does not raise for that
            raise ConnectionError(f"The connection was cut, {missing:,} bytes before the end")


def _is_whole(path: Path, sha256: str) -> bool:
    return path.exists() and _sha256(path) == sha256


def _sha256(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
