"""The documented home of `Source` and `read_source`."""

from warpsmith.common.source import Source, read_source

__all__ = ["Source", "read_source"]
