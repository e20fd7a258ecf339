"""Conversion of time zone objects and names to the names that a file can store."""

import datetime
import re
import zoneinfo


def is_time_zone(name: str) -> bool:
    """Return whether `name` is an IANA name or an offset such as +01:00."""
    try:
        return bool(re.fullmatch(r"UTC|[-+]([01]\d|2[0-3]):[0-5]\d", name) or zoneinfo.ZoneInfo(name))
    except KeyError, ValueError, OSError:
        return False


def normalize_zone_name(name: str) -> str:
    """Return a storable form of an Arrow zone name. An unknown zone becomes UTC, which changes no instant."""
    if offset := re.fullmatch(r"([-+]\d\d)(\d\d)?", name):
        name = f"{offset[1]}:{offset[2] or '00'}"
    return name if is_time_zone(name) else "UTC"


def get_zone_name(zone: datetime.tzinfo) -> str:
    """Return a storable name for a zone object. Arrow would use its abbreviation, which may denote another zone."""
    # zoneinfo, pytz and dateutil each have their own attribute for the IANA name.
    for attribute in ("key", "zone", "_filename"):
        if isinstance(path := getattr(zone, attribute, None), str):
            return normalize_zone_name(path.rpartition("zoneinfo/")[2])
    offsets = {datetime.datetime(2024, month, 1, tzinfo=zone).strftime("%:z") for month in (1, 7)}
    return normalize_zone_name(offsets.pop()) if len(offsets) == 1 and offsets != {"+00:00"} else "UTC"
