"""Compiled templates, kept because compiling them takes longer than all else in a report."""

from contextlib import suppress
from pathlib import Path

from jinja2.bccache import Bucket, BytecodeCache

from npubench.checksums import seal, unseal
from npubench.files import cache_root, replacing


class TemplateCache(BytecodeCache):
    """A checksummed cache of compiled templates.

    Jinja's own cache would run damaged bytecode, and fail the report where it cannot write.
    """

    def load_bytecode(self, bucket: Bucket) -> None:
        with suppress(OSError, ValueError):
            bucket.bytecode_from_string(unseal(_path(bucket).read_bytes()))

    def dump_bytecode(self, bucket: Bucket) -> None:
        with suppress(OSError), replacing(_path(bucket)) as scratch:
            scratch.write_bytes(seal(bucket.bytecode_to_string()))


def _path(bucket: Bucket) -> Path:
    return cache_root() / "templates" / bucket.key
