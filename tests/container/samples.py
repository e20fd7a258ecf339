"""Helpers that create, update and read small containers whose manifest lists byte strings."""

from bpformat.container import Snapshot, begin_transaction, create_container


def write_file(path, *payloads, growable=True, overwrite=False):
    with create_container(path, growable=growable, overwrite=overwrite) as writer:
        writer.commit({"payloads": [writer.add_section(payload) for payload in payloads]})
    return path


def append_payload(path, payload):
    with begin_transaction(path) as transaction:
        transaction.commit({"payloads": [*transaction.snapshot.manifest["payloads"], transaction.add_section(payload)]})


def compact_file(path):
    with begin_transaction(path) as transaction, transaction.rewrite() as writer:
        writer.commit({"payloads": [writer.add_section(payload) for payload in read_payloads(transaction.snapshot)]})


def read_payloads(snapshot):
    return [snapshot.read(section).tobytes() for section in snapshot.manifest["payloads"]]


def read_verified(path):
    with Snapshot(path) as snapshot:
        snapshot.verify()
        return snapshot.generation, read_payloads(snapshot)
