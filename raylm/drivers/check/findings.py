"""The result of `raylm check`."""

from dataclasses import dataclass, field
from typing import Any, Literal

Kind = Literal["device", "storage", "fast_path", "collectives", "recipe"]
Status = Literal["ok", "failed", "skipped"]


@dataclass(frozen=True)
class Finding:
    """The outcome of one check."""

    kind: Kind
    name: str
    status: Status
    detail: str  # What was found, or why the check failed or was skipped.
    figures: dict[str, Any] = field(default_factory=dict)  # The numbers in `detail`, for programs.
    node: str = ""  # The kind of node on which it ran. It is empty without Ray, and for the workers as a group.


@dataclass(frozen=True)
class Check:
    """All findings of `raylm.check`."""

    findings: list[Finding]

    @property
    def failures(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.status == "failed"]

    @property
    def ok(self) -> bool:
        """Whether nothing failed."""
        return not self.failures

    def summary(self) -> dict[str, Any]:
        """What `raylm check --json` prints."""
        rows = [
            {"kind": it.kind, "name": it.name, "node": it.node, "status": it.status, "detail": it.detail} | it.figures
            for it in self.findings
        ]
        return {"ok": self.ok, "checks": rows}

    def table(self) -> tuple[list[str], list[list[str]]]:
        """The header and the rows that `raylm check` prints. The column of nodes is left out if it would be empty."""
        header = ["node", "check", "name", "result", "details"]
        rows = [[it.node, it.kind.replace("_", " "), it.name, it.status, it.detail] for it in self.findings]
        if any(finding.node for finding in self.findings):
            return header, rows
        return header[1:], [row[1:] for row in rows]
