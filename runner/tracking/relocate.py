"""Points a SQLite store at its artifacts after a move. MLflow keeps their paths absolute."""

import contextlib
import sqlite3
from pathlib import Path
from urllib.parse import unquote, urlparse


def follow(database: Path, artifacts: Path) -> None:
    """MLflow has no call for this. It writes nothing where nothing has moved."""
    new, is_beside = artifacts.as_uri(), database.parent == artifacts.parent
    with contextlib.closing(sqlite3.connect(database, timeout=30)) as store, store:
        query = "SELECT DISTINCT artifact_location FROM experiments WHERE artifact_location LIKE ?"
        for (old,) in store.execute(query, [f"file://%/{artifacts.name}"]).fetchall():
            # A store that lies elsewhere may serve several output folders.
            if old != new and (is_beside or not _path(old).exists()):
                update = "UPDATE experiments SET artifact_location = ? WHERE artifact_location = ?"
                store.execute(update, [new, old])
        query = "SELECT run_uuid, artifact_uri FROM runs WHERE instr(artifact_uri, ?) != 1"
        for run, old in store.execute(query, [f"{new}/"]).fetchall():
            if not (old.endswith(f"/{run}/artifacts") and (artifacts / run).is_dir()):
                continue
            update = "UPDATE runs SET artifact_uri = ? WHERE run_uuid = ?"
            store.execute(update, [f"{new}/{run}/artifacts", run])
            store.execute(
                "UPDATE tags SET value = ?2 || substr(value, length(?1) + 1) "
                "WHERE key = 'folder' AND run_uuid = ?3 AND instr(value, ?1) = 1",
                [f"{_path(old).parents[2]}/", f"{artifacts.parent}/", run],
            )


def adopt_default(database: Path, artifacts: Path) -> None:
    """MLflow makes the experiment Default itself, with its artifacts in the working directory."""
    with contextlib.closing(sqlite3.connect(database, timeout=30)) as store, store:
        update = "UPDATE experiments SET artifact_location = ? WHERE experiment_id = 0"
        store.execute(update, [artifacts.as_uri()])


def _path(uri: str) -> Path:
    return Path(unquote(urlparse(uri).path))
