"""Folders and files that are named by a URI, on any filesystem that pyarrow has."""

import re
from dataclasses import dataclass
from typing import Any
from urllib.parse import SplitResult, urlsplit

from stress.errors import BadInput
from stress.scenario.document import MAX_FILE_BYTES, decode, printable

_URI = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*://")
# The options that say where a store is. Any other may be a credential.
_PUBLIC_OPTIONS = {"endpoint_override", "scheme", "region", "default_location", "enable_tls"}
# The SDK's own retries would take minutes to report a wrong endpoint. The caller retries instead.
_S3_CONNECT_S, _S3_SILENCE_S, _S3_ATTEMPTS = 5.0, 15.0, 2


def is_uri(text: str) -> bool:
    return _URI.match(text) is not None


@dataclass(frozen=True)
class Uri:
    parts: SplitResult

    @classmethod
    def parse(cls, text: str) -> "Uri":
        try:
            return cls(urlsplit(text))
        except ValueError:
            raise BadInput(f"this {text.partition(':')[0]} URI is malformed") from None

    def __truediv__(self, name: str) -> "Uri":
        return Uri(self.parts._replace(path=f"{self.parts.path.rstrip('/')}/{name}"))

    def __str__(self) -> str:
        """Without credentials, so that it can be stored and shown."""
        parts = self.parts
        # A secret may hold a slash, which ends the authority early.
        place = re.sub(r"^[^/]*:.*@", "", parts.netloc + parts.path)
        kept = [one for one in parts.query.split("&") if one.partition("=")[0] in _PUBLIC_OPTIONS]
        return f"{parts.scheme}://{place}{'?' * bool(kept)}{'&'.join(kept)}"

    @property
    def whole(self) -> str:
        parts = self.parts
        return f"{parts.scheme}://{parts.netloc}{parts.path}{'?' * bool(parts.query)}{parts.query}"

    def open(self) -> tuple[Any, str]:
        """The filesystem and the path on it. Raises `OSError`."""
        import pyarrow as pa
        from pyarrow import fs

        try:
            system, path = fs.FileSystem.from_uri(self.whole)
        except (pa.ArrowException, OSError, ValueError, ImportError) as error:
            raise OSError(self.scrubbed(error)) from None
        if system.type_name == "s3":
            (options,) = system.__reduce__()[1]
            options |= {
                "connect_timeout": _S3_CONNECT_S,
                "request_timeout": _S3_SILENCE_S,
                "retry_strategy": fs.AwsStandardS3RetryStrategy(_S3_ATTEMPTS),
            }
            system = fs.S3FileSystem(**options)
        return system, path

    def scrubbed(self, error: Exception) -> str:
        return printable(str(error).replace(self.whole, str(self)))[:400]


def read_scenario_text(source: str) -> str:
    """The file at this URI, or the scenario of the run that is there."""
    import pyarrow as pa

    uri = Uri.parse(source)
    try:
        system, path = uri.open()
        if not system.get_file_info(path).is_file:
            path = f"{path.rstrip('/')}/scenario.yaml"
        with system.open_input_stream(path, compression=None) as file:
            return decode(file.read(MAX_FILE_BYTES + 1), str(uri))
    except FileNotFoundError:
        raise BadInput(f"{uri}: no such file or run") from None
    except (OSError, pa.ArrowException) as error:
        raise BadInput(f"{uri}: cannot be read: {uri.scrubbed(error)}") from None
