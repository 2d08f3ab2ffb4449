"""A job as the user gave it: a TOML's text and the flags that override it, or a recipe's flags."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from titan_elastic.config import ConfigError

_MAX_BYTES = 1 << 20


@dataclass(frozen=True)
class JobSource:
    """An unparsed job config. It travels as text, so other hosts do not need the file."""

    path: str
    """The TOML's path, as the user gave it. It is empty for a recipe, which the flags name."""
    text: str
    """The TOML's content."""
    flags: list[str]
    """The command-line arguments that override it, such as `--training.steps 100`."""

    @property
    def is_recipe(self) -> bool:
        return not self.path

    @classmethod
    def read(cls, path: str, flags: list[str]) -> Self:
        """Reads the TOML at `path`. Raises `ConfigError` if it cannot be read as text."""
        try:
            if Path(path).stat().st_size > _MAX_BYTES:
                raise ConfigError("this is over 1 MiB, too large for a job's TOML")
            return cls(path, Path(path).read_text(encoding="utf-8-sig"), flags)
        except OSError as error:
            raise ConfigError(f"cannot read it: {error.strerror}") from None
        except UnicodeDecodeError:
            raise ConfigError("this is not UTF-8 text. Save it as UTF-8") from None
