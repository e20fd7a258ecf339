"""A disk that simulates crashes and ENOSPC errors for any code that writes through `filesystem.disk`.

    assert_survives_crashes(tmp_path, observe, first_action, second_action)
    assert_survives_a_full_disk(tmp_path, observe, action)

Actions take no arguments and modify files directly inside the directory. `observe()` opens those files and returns
their contents as a value that supports `==`; a missing file counts as None. The files are real, so readers, locks and
memory maps need no simulation: the disk only tracks the changes that have not been synced.
"""

import errno
import os
import random
from dataclasses import dataclass, field, replace
from pathlib import Path

from bpformat._utils import filesystem


@dataclass(frozen=True)
class DiskState:
    """The durable and the unsynced state of a disk. Files are identified by an integer id."""

    contents: dict = field(default_factory=dict)  # Durable bytes by file id.
    names: dict = field(default_factory=dict)  # Durable directory entries: file id by name.
    writes: tuple = ()  # Unsynced (file id, offset, bytes), or (file id, size, None) for a resize.
    renames: tuple = ()  # Unsynced {name: file id or None}. Each dict is applied atomically.

    @classmethod
    def from_directory(cls, directory):
        paths = sorted(path for path in directory.iterdir() if path.is_file() and not path.is_symlink())
        return cls(
            {file_id: path.read_bytes() for file_id, path in enumerate(paths)},
            {path.name: file_id for file_id, path in enumerate(paths)},
        )

    def apply_pending(self):
        contents = {file: bytearray(data) for file, data in self.contents.items()}
        for file, offset, data in self.writes:
            content = contents[file]
            content.extend(bytes(max(0, offset - len(content))))
            content[offset : None if data is None else offset + len(data)] = data or b""
        names = dict(self.names)
        for rename in self.renames:
            names.update(rename)
        return DiskState(
            {file: bytes(data) for file, data in contents.items()},
            {name: file for name, file in names.items() if file is not None},
        )

    def simulate_power_loss(self, rng, count):
        """Return states after a power loss, with no, all, single, or `count` random torn unsynced changes applied."""
        choices = [((), ()), (self.writes, self.renames), ((), self.renames)]
        choices += [((write,), ()) for write in self.writes[-3:]]
        choices += [((), (rename,)) for rename in self.renames]
        for _ in range(count):
            writes = [fragment for write in _sample_changes(rng, self.writes) for fragment in _tear_write(rng, *write)]
            choices.append((tuple(writes), tuple(_sample_changes(rng, self.renames))))
        return [replace(self, writes=writes, renames=renames).apply_pending() for writes, renames in choices]

    def list_files(self):
        """Return the names and contents that a running program sees."""
        state = self.apply_pending()
        return tuple(sorted((name, state.contents[file]) for name, file in state.names.items()))

    def restore(self, directory):
        for path in directory.iterdir():
            if path.is_file() and not path.is_symlink():
                path.unlink()  # Unlink instead of overwriting, because the file may be memory-mapped.
        for name, data in self.list_files():
            (directory / name).write_bytes(data)


def _sample_changes(rng, changes):
    kept = [change for change in changes if rng.random() < 0.7]
    rng.shuffle(kept)
    return kept


def _tear_write(rng, file, offset, data):
    if not data:
        return [(file, offset, data)]
    split_index = rng.randrange(len(data))
    prefix, suffix = (file, offset, data[:split_index]), (file, offset + split_index, data[split_index:])
    garbage = (file, offset, rng.randbytes(len(data)))
    return rng.choice([[prefix], [suffix], [prefix, suffix], [garbage]])


class SimulatedDisk(filesystem.Disk):
    """Replaces the real disk inside a `with` block, and records the state before and after each step in `history`.

    After `full_after` steps, each operation that can allocate space fails, up to `max_failures` times.
    """

    def __init__(self, directory, initial_state=None, *, full_after=None, max_failures=float("inf"), hard_links=True):
        self.directory = Path(directory).resolve()
        self.history = [initial_state or DiskState.from_directory(self.directory)]
        if initial_state:
            initial_state.restore(self.directory)
        self.step_count = 0
        self.failed_operations = []
        self._full_after, self._max_failures, self._hard_links = full_after, max_failures, hard_links
        self._file_id_by_inode = {
            (self.directory / name).stat().st_ino: file
            for name, file in self.current_state.apply_pending().names.items()
        }

    def __enter__(self):
        self._real_disk, filesystem.disk = filesystem.disk, self
        return self

    def __exit__(self, *exc_info):
        filesystem.disk = self._real_disk

    @property
    def current_state(self):
        return self.history[-1]

    def write(self, file, offset, data):
        try:
            self._allocate_space("write")
        except OSError:
            data = data[: len(data) // 2]
            raise
        finally:
            super().write(file, offset, data)
            self._record_state(writes=(*self.current_state.writes, (self._get_file_id(file), offset, bytes(data))))

    def resize(self, file, size):
        if size > os.fstat(file.fileno()).st_size:
            self._allocate_space("resize")
        super().resize(file, size)
        self._record_state(writes=(*self.current_state.writes, (self._get_file_id(file), size, None)))

    def sync(self, file):
        self._allocate_space("sync")
        file_id = self._get_file_id(file)
        file.seek(0)  # Read the file, because `atomic_write` lets other libraries write to it directly.
        self._record_state(
            contents=self.current_state.contents | {file_id: file.readall()},
            writes=tuple(write for write in self.current_state.writes if write[0] != file_id),
        )

    def create(self, path, mode):
        self._allocate_space("create")
        super().create(path, mode)
        file_id = self._file_id_by_inode[path.stat().st_ino] = len(self.current_state.contents)
        self._record_state(
            contents=self.current_state.contents | {file_id: b""},
            renames=(*self.current_state.renames, {path.name: file_id}),
        )

    def link(self, source, path):
        if not self._hard_links:
            raise filesystem.make_os_error(errno.EPERM, path)
        self._allocate_space("link")
        super().link(source, path)
        self._record_state(
            renames=(*self.current_state.renames, {path.name: self._file_id_by_inode[path.stat().st_ino]})
        )

    def replace(self, source, path):
        self._allocate_space("replace")
        super().replace(source, path)
        self._record_state(
            renames=(
                *self.current_state.renames,
                {source.name: None, path.name: self._file_id_by_inode[path.stat().st_ino]},
            )
        )

    def remove(self, path):
        if path.exists():
            super().remove(path)
            self._record_state(renames=(*self.current_state.renames, {path.name: None}))

    def sync_directory(self, directory):
        assert directory == self.directory, f"Only {self.directory} is simulated, not {directory}."
        self._allocate_space("sync_directory")
        self._record_state(names=self.current_state.apply_pending().names, renames=())

    def _get_file_id(self, file):
        return self._file_id_by_inode[os.fstat(file.fileno()).st_ino]

    def _record_state(self, **changes):
        self.history.append(replace(self.current_state, **changes))

    def _allocate_space(self, operation):
        self.step_count += 1
        if (
            self._full_after is not None
            and self.step_count > self._full_after
            and len(self.failed_operations) < self._max_failures
        ):
            self.failed_operations.append(operation)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


class _CrashChecker:
    def __init__(self, directory, observe, samples, seed, hard_links):
        self.directory, self._observe, self._samples, self._hard_links = directory, observe, samples, hard_links
        self.rng = random.Random(seed)
        self._observation_cache = {}

    def create_disk(self, initial_state, **options):
        return SimulatedDisk(self.directory, initial_state, hard_links=self._hard_links, **options)

    def observe_state(self, disk_state):
        """Return the result of `observe` for a disk state. Temporary files are hidden and cannot affect it."""
        key = tuple(file for file in disk_state.list_files() if not file[0].startswith("."))
        if key not in self._observation_cache:
            disk_state.restore(self.directory)
            try:
                self._observation_cache[key] = self._observe()
            except FileNotFoundError:
                self._observation_cache[key] = None
        return self._observation_cache[key]

    def check_power_loss(self, history, allowed):
        """Check the possible outcomes of a power loss in each disk state, and return the distinct ones."""
        outcomes = {}
        for step, disk_state in enumerate(history):
            for outcome in disk_state.simulate_power_loss(self.rng, self._samples):
                state = self.observe_state(outcome)
                assert state in allowed, f"A crash after step {step} left {state!r}, not one of {allowed!r}."
                outcomes[outcome.list_files()] = outcome
        return list(outcomes.values())

    def check_action(self, initial_state, action, unsynced_state=()):
        with self.create_disk(initial_state) as disk:
            action()
        before, after = self.observe_state(initial_state), self.observe_state(disk.current_state)
        outcomes = self.check_power_loss(disk.history, [*unsynced_state, before, after])
        self.check_power_loss([disk.current_state], [after])  # The action has returned, so it must be durable.
        return disk, outcomes


def assert_survives_crashes(
    directory, observe, action, next_action=None, *, samples=6, repeats=40, seed=0, hard_links=True
):
    """Simulate a power loss at each step of `action`, which must be atomic, and durable once it returns.

    `next_action`, which must work from either state, is interrupted in the same way. It starts from a process kill at
    each step of `action` (with the unsynced changes still pending), and from `repeats` of the power loss outcomes.
    The directory ends in the state after `action`.
    """
    checker = _CrashChecker(directory, observe, samples, seed, hard_links)
    initial_state = DiskState.from_directory(directory)
    disk, outcomes = checker.check_action(initial_state, action)
    assert disk.step_count, "The action wrote nothing through the container."
    if next_action:
        for killed_state in disk.history:
            checker.check_action(killed_state, next_action, [checker.observe_state(initial_state)])
        for outcome in checker.rng.sample(outcomes, min(repeats, len(outcomes))):
            checker.check_action(outcome, next_action)
    disk.current_state.restore(directory)


def assert_survives_full_disk(directory, observe, action, *, samples=2, seed=0, hard_links=True):
    """Simulate a transient and a permanent ENOSPC error at each step of `action`.

    The action must succeed durably, or raise that error and leave no new file. After a failed write the state must be
    the old one; after a failed sync it may be the old or the new one. The directory ends in the state after `action`.
    """
    checker = _CrashChecker(directory, observe, samples, seed, hard_links)
    initial_state = DiskState.from_directory(directory)
    with checker.create_disk(initial_state) as reference_disk:
        action()
    assert reference_disk.step_count, "The action wrote nothing through the container."
    before, after = checker.observe_state(initial_state), checker.observe_state(reference_disk.current_state)
    for step in range(reference_disk.step_count):
        for max_failures in 1, float("inf"):
            with checker.create_disk(initial_state, full_after=step, max_failures=max_failures) as disk:
                try:
                    action()
                except OSError as error:
                    assert error.errno == errno.ENOSPC
                    allowed = [before, after] if disk.failed_operations[0].startswith("sync") else [before]
                    assert disk.current_state.apply_pending().names.keys() == initial_state.names.keys(), (
                        f"Step {step} left a file behind."
                    )
                    assert checker.observe_state(disk.current_state) in allowed, (
                        f"Step {step} failed but changed the state."
                    )
                else:
                    checker.check_power_loss([disk.current_state], [after])
            checker.check_power_loss(disk.history, [before, after])
    reference_disk.current_state.restore(directory)
