"""Updates to a growable file under the writer lock. `spec/container.md` explains why each step is crash-safe."""

import errno
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from io import FileIO
from pathlib import Path

from bpformat._utils import filesystem
from bpformat._utils.atomic_write import open_temporary_file, remove_abandoned_files
from bpformat._utils.locking import is_same_file, lock_writer
from bpformat.container.section import Section
from bpformat.container.serialization import Buffer
from bpformat.container.snapshot import Snapshot
from bpformat.container.superblock import GROWABLE, KNOWN_WRITER_FLAGS, Commit, read_superblock, reject_unknown_flags
from bpformat.container.writer import ContainerWriter, open_writer
from bpformat.errors import InputError
from bpformat.typing import Record, StrPath


@contextmanager
def begin_transaction(path: StrPath, *, threads: int | None = 1) -> Iterator["Transaction"]:
    """Acquire the writer lock of a growable file and yield a transaction. Uncommitted writes are rolled back."""
    filesystem.open_existing(path, "r+").close()  # An invalid path fails under its own name, and without blocking.
    with lock_writer(path), filesystem.open_existing(path, "r+") as file:
        transaction, process_id = Transaction(file, Path(os.path.realpath(path)), threads), os.getpid()
        try:
            yield transaction
        finally:
            transaction.snapshot.close()
            if not file.closed and os.getpid() == process_id:  # A forked child may unwind its parent's stack.
                with suppress(OSError):  # Readers ignore the tail, and the next writer retries.
                    transaction._recover()
                    transaction._mirror_and_truncate()


class Transaction:
    """Appends to a locked file. `snapshot` is the latest commit; the next manifest may reference its sections."""

    def __init__(self, file: FileIO, real_path: Path, threads: int | None) -> None:
        self._file, self._threads = file, threads
        self._real_path = real_path
        self.snapshot = Snapshot.from_file(file, threads)
        superblock = self.snapshot.superblock
        if superblock.kind is not GROWABLE:
            raise InputError(
                f"{self.snapshot.path} is an archive, which is immutable; convert it to the mapped layout first.",
                path=self.snapshot.path,
            )
        reject_unknown_flags(self.snapshot.path, superblock.commit.writer_flags & ~KNOWN_WRITER_FLAGS, "writer")
        remove_abandoned_files(real_path.parent)
        # The writer that renamed the file may have crashed before it synced the directory.
        filesystem.disk.sync_directory(real_path.parent)
        self._is_consistent = not superblock.has_tail and not superblock.stale_offsets
        self._writer = ContainerWriter(
            file, GROWABLE, superblock.commit, self.snapshot.list_sections(), self._write_commit, threads
        )
        self._is_closed = False

    def add_section(self, buffer: Buffer) -> Section:
        """Write a section; see `ContainerWriter.add_section`."""
        self._require_open()
        self._recover()
        return self._writer.add_section(buffer)

    def commit(self, manifest: Record, reader_flags: int = 0) -> None:
        """Commit `manifest`; see `ContainerWriter.commit`. Another commit or a rewrite may follow."""
        self._require_open()
        self._recover()
        self._writer.commit(manifest, reader_flags)

    @contextmanager
    def rewrite(self, check: Callable[[StrPath], None] | None = None) -> Iterator[ContainerWriter]:
        """Yield a writer for an empty file. If it is committed and passes `check`, it replaces this file on exit.

        That closes the transaction. On Windows, no view of `snapshot` may outlive the block.
        """
        self._require_open()
        with open_temporary_file(self._real_path, overwrite=True) as temporary_file:
            is_committed = False

            def mark_committed() -> None:
                nonlocal is_committed
                self._require_open()
                is_committed = True

            generation = self.snapshot.generation
            with open_writer(temporary_file.path, GROWABLE, generation, mark_committed, self._threads) as writer:
                yield writer
            if not is_committed:
                return
            if check:
                check(temporary_file)
            if not is_same_file(os.fstat(self._file.fileno()), self._real_path):
                raise OSError(errno.ESTALE, "The file was replaced while it was being rewritten", self._file.name)
            # Windows cannot replace a file that is open or mapped.
            self.snapshot.close()
            self._file.close()
            temporary_file.commit(is_locked=True)

    def _write_commit(self, commit: Commit) -> None:
        self._is_closed = True  # Reset on success only: after a failed sync, the state of the disk is unknown.
        # A one-byte tail tells `Snapshot.verify` that the commit records may differ temporarily.
        filesystem.disk.resize(self._file, commit.length + 1)
        filesystem.disk.sync(self._file)
        # Readers can map the commit as soon as its record is written, so it must not be rolled back from here on.
        self._is_consistent = False
        filesystem.disk.write(self._file, GROWABLE.record_offsets[0], GROWABLE.pack_commit(commit))
        filesystem.disk.sync(self._file)
        with suppress(OSError):  # The commit is durable, so it must not be reported as failed.
            self._mirror_and_truncate()
        self.snapshot = Snapshot.from_file(self._file, self._threads)
        self._is_closed = False

    def _recover(self) -> None:
        """Complete an interrupted commit, so that both commit records are durable and equal."""
        if not self._is_consistent:
            filesystem.disk.sync(self._file)
            self._mirror_and_truncate()

    def _mirror_and_truncate(self) -> None:
        """Copy the latest commit record, which must be durable, over the stale one, then truncate the tail."""
        superblock = read_superblock(self._file)
        for offset in superblock.stale_offsets:
            filesystem.disk.write(self._file, offset, GROWABLE.pack_commit(superblock.commit))
            filesystem.disk.sync(self._file)
        if superblock.has_tail:
            filesystem.disk.resize(self._file, superblock.commit.length)
        self._is_consistent = True

    def _require_open(self) -> None:
        if self._is_closed or self._file.closed:
            raise InputError(
                f"The transaction on {self.snapshot.path} is closed; begin a new one.", path=self.snapshot.path
            )
