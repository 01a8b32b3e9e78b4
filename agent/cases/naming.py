"""Which case a file belongs to, and the names under which both leave the station."""

import hmac
import re
from dataclasses import dataclass
from pathlib import Path

from agent.config.cases import CaseSettings
from agent.errors import UserError
from agent.vision.filenames import as_text, extension

MIN_KEY_BYTES = 16

_YEAR = r"(?:19|20)\d\d"
_MONTH = r"(?:0[1-9]|1[0-2])"
_DAY = r"(?:0[1-9]|[12]\d|3[01])"
_SHORT_DAY = rf"(?:{_DAY}|[1-9])(?:st|nd|rd|th)?"
_NAMED_MONTH = (
    r"(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    r"|sep(?:t|tember)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)"
)
_ANY_MONTH = rf"(?:{_MONTH}|[1-9]|{_NAMED_MONTH})"
_ANY_YEAR = rf"(?:{_YEAR}|\d\d)"
_GAP = r"[-_.,/ 年月]{1,2}"
_DATES = [
    _YEAR + _MONTH + _DAY,
    _DAY + _MONTH + _YEAR,
    _MONTH + _DAY + _YEAR,
    _SHORT_DAY + _NAMED_MONTH + _ANY_YEAR,
    _GAP.join([_ANY_YEAR, _ANY_MONTH, _SHORT_DAY]),
    _GAP.join([_SHORT_DAY, _ANY_MONTH, _ANY_YEAR]),
    _GAP.join([_ANY_MONTH, _SHORT_DAY, _ANY_YEAR]),
    _GAP.join([_YEAR, _MONTH + _DAY]),
    _GAP.join([_YEAR, f"(?:{_MONTH}|{_NAMED_MONTH})"]),
    _GAP.join([_NAMED_MONTH, _YEAR]),
]
# A date may be spread over folders, as in 2025/03/14. DCIM/100CANON is as shared as a date.
_CAMERA_MADE = re.compile(
    rf"(?:^|/)(?:(?:{'|'.join(_DATES)})[日月]?|DCIM(?:/\d{{3}}\w{{5}}|/Camera)?)$", re.IGNORECASE
)


@dataclass(frozen=True)
class CaptureName:
    capture: str
    case_id: str | None
    note: str = ""  # why a capture in a folder has no case


class CaseNamer:
    def __init__(self, settings: CaseSettings) -> None:
        self._pattern = settings.pattern
        key_file = settings.pseudonym_key_file
        self._key = _read_key(key_file) if key_file else None

    def __call__(self, path: str) -> CaptureName:
        """`path` is relative to the watched folder."""
        capture = as_text(path)
        folder, _, file = capture.rpartition("/")
        case_id, note = self._from_pattern(file), ""
        if case_id is None and _CAMERA_MADE.search(folder):
            note = "no case: patients share a folder that is named by a date or by the camera"
        elif case_id is None:
            case_id = folder or None
        if self._key is not None:
            case_id = case_id and self.public(case_id)
            hidden = f"{self.public(capture)}.{extension(file)}"
            capture = f"{case_id}/{hidden}" if case_id else hidden
        return CaptureName(capture, case_id, note)

    def public(self, name: str) -> str:
        """The pseudonym of a name, or the name itself at a site that uses none."""
        if self._key is None:
            return name
        return hmac.new(self._key, name.encode(), "sha256").hexdigest()[:20]

    def _from_pattern(self, file: str) -> str | None:
        found = self._pattern.search(file) if self._pattern else None
        return (found and found[found.re.groupindex.get("case", 1)]) or None


def _read_key(file: Path) -> bytes:
    try:
        key = file.read_bytes().strip()
    except OSError as error:
        raise UserError(f"cases.pseudonym_key_file: {file}: {error.strerror}") from error
    if len(key) < MIN_KEY_BYTES:
        raise UserError(
            f"cases.pseudonym_key_file: {file} is shorter than {MIN_KEY_BYTES} bytes; "
            "make a key with `openssl rand -hex 32`"
        )
    return key
