import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from bpformat.container import begin_transaction
from bpformat.errors import InputError
from tests.container.samples import append_payload, compact_file, read_payloads, read_verified, write_file


def test_append_overwrites_only_commit_records(tmp_path):
    path = write_file(tmp_path / "f", b"one" * 9000)
    before = path.read_bytes()
    append_payload(path, b"two")
    assert path.read_bytes()[4136 : len(before)] == before[4136:]
    assert path.stat().st_size < len(before) + 150
    assert read_verified(path) == (2, [b"one" * 9000, b"two"])


def test_failed_or_uncommitted_transaction_leaves_bytes_unchanged(tmp_path):
    path = write_file(tmp_path / "f", b"one")
    before = path.read_bytes()
    with begin_transaction(path) as transaction:
        transaction.add_section(b"two")
    with pytest.raises(KeyboardInterrupt), begin_transaction(path) as transaction, transaction.rewrite() as writer:
        transaction.add_section(b"two")
        writer.add_section(b"three")
        raise KeyboardInterrupt
    assert path.read_bytes() == before
    assert list(tmp_path.iterdir()) == [path]


def test_fixed_file_rejects_updates(tmp_path):
    with pytest.raises(InputError, match="archive"):
        append_payload(write_file(tmp_path / "f", growable=False), b"x")


def test_transaction_can_commit_twice_then_rewrite(tmp_path):
    path = write_file(tmp_path / "f", b"secret")
    with begin_transaction(path) as transaction:
        for payload in b"two", b"three":
            transaction.commit({"payloads": [transaction.add_section(payload)]})
            assert read_verified(path)[1] == read_payloads(transaction.snapshot) == [payload]
        with transaction.rewrite() as writer:
            with pytest.raises(InputError, match="another file"):
                writer.commit(transaction.snapshot.manifest)
            writer.commit({"payloads": [writer.add_section(b"four")]})
        with pytest.raises(InputError, match=r"transaction on .* is closed"):
            transaction.commit({})
    assert read_verified(path) == (4, [b"four"])
    assert b"secret" not in path.read_bytes()


def test_rewrite_follows_symlinks_and_preserves_permissions(tmp_path):
    path, link = write_file(tmp_path / "f", b"one"), tmp_path / "link"
    path.chmod(0o640)
    link.symlink_to("f")
    compact_file(link)
    assert link.is_symlink()
    assert path.stat().st_mode & 0o777 == 0o640
    assert read_verified(path) == (2, [b"one"])


def test_rewrite_does_not_revert_concurrent_overwrite(tmp_path):
    path = write_file(tmp_path / "f", b"one")
    with (
        pytest.raises(OSError, match="replaced"),
        begin_transaction(path) as transaction,
        transaction.rewrite() as writer,
    ):
        write_file(path.with_name("newer"), b"newer")
        path.with_name("newer").replace(path)  # Another program takes no lock.
        writer.commit({})
    assert read_verified(path) == (1, [b"newer"])


def test_writers_are_serialized_across_rewrites(tmp_path):
    path = write_file(tmp_path / "f")

    def run_writer(index):
        append_payload(path, b"%d" % index)
        if index % 3 == 0:
            compact_file(path)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(run_writer, range(30)))
    generation, payloads = read_verified(path)
    assert (generation, sorted(map(int, payloads))) == (41, list(range(30)))


def test_view_that_outlives_transaction_does_not_hold_lock(tmp_path):
    path = write_file(tmp_path / "f", b"one")
    with begin_transaction(path) as transaction:
        view = transaction.snapshot.read(transaction.snapshot.list_sections()[0])
    thread = threading.Thread(target=append_payload, args=(path, view), daemon=True)
    thread.start()
    thread.join(60)
    assert read_verified(path) == (2, [b"one", b"one"])
