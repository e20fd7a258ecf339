"""The container format of `spec/container.md`: checksummed sections and atomic commits. Sections are opaque bytes."""

from bpformat.container.section import Section
from bpformat.container.serialization import pack_record, unpack_record
from bpformat.container.snapshot import Snapshot
from bpformat.container.superblock import MAGIC
from bpformat.container.transaction import Transaction, begin_transaction
from bpformat.container.writer import ContainerWriter, create_container

__all__ = [
    "MAGIC",
    "ContainerWriter",
    "Section",
    "Snapshot",
    "Transaction",
    "begin_transaction",
    "create_container",
    "pack_record",
    "unpack_record",
]
