"""What a check says."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Diagnosis:
    check: str
    result: Literal["ok", "skipped", "warning", "failed"]
    detail: str
    remedy: str = ""

    @classmethod
    def of_error(cls, check: str, error: Exception, remedy: str) -> "Diagnosis":
        return cls(check, "failed", str(error), remedy)

    def __str__(self) -> str:
        lines = [f"{self.result:<8} {self.check:<12} {self.detail}"]
        if self.remedy:
            lines.append(f"{'':<21} to mend: {self.remedy}")
        return "\n".join(line if line.isprintable() else ascii(line)[1:-1] for line in lines)
