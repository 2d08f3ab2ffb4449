"""Private. A job as the user gave it: the TOML's text and the flags that override it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from titan_elastic.config import ConfigError

_MAX_BYTES = 1 << 20


@dataclass(frozen=True)
class JobSource:
    path: str
    text: str
    flags: list[str]

    @classmethod
    def read(cls, path: str, flags: list[str]) -> Self:
        try:
            if Path(path).stat().st_size > _MAX_BYTES:
                raise ConfigError("this is over 1 MiB, too large for a job's TOML")
            return cls(path, Path(path).read_text(encoding="utf-8-sig"), flags)
        except OSError as error:
            raise ConfigError(f"cannot read it: {error.strerror}") from None
        except UnicodeDecodeError:
            raise ConfigError("this is not UTF-8 text. Save it as UTF-8") from None
