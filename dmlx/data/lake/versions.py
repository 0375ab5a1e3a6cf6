"""Ways to name an earlier state of a table."""

from datetime import UTC, datetime
from numbers import Integral

from dmlx.errors import DmlxError

TableVersion = int | str | datetime


def checked_version(version: object) -> TableVersion | None:
    """Return a number, a time or a name. Digits are a number, as they come from a command line."""
    if isinstance(version, str) and version.isdecimal():
        return int(version)
    if isinstance(version, Integral) and not isinstance(version, bool) and int(version) >= 0:
        return int(version)
    if version is None or isinstance(version, str | datetime):
        return version
    raise DmlxError(f"version must be a whole number from 0, or a time such as '2025-01-31T12:00', not {version!r}.")


def as_time(version: TableVersion) -> datetime:
    """Return the time that `version` names. Without a zone, it is in UTC."""
    try:
        time = version if isinstance(version, datetime) else datetime.fromisoformat(str(version))
    except ValueError:
        raise DmlxError(f"The table has no version {version!r}. Give a number, or a time such as 2025-01-31.") from None
    return time.replace(tzinfo=time.tzinfo or UTC)
