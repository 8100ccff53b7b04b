"""The action for a scored row under `block = true`, and the draw of the control group."""

import hmac
from dataclasses import dataclass, field
from typing import Any

from foldproof.config.sections import ACTION, ALLOW, BLOCK, PROPENSITY

_DRAW_BYTES = 8


@dataclass(frozen=True)
class BlockingPolicy:
    """A policy that blocks every alert outside the control group, which `secret` and `control_fraction` determine."""

    control_fraction: float
    secret: str = field(repr=False)

    def decide_action(self, is_alert: bool, row_key: str | None) -> dict[str, Any]:
        """Return the `action` and `propensity` of a response. `row_key` is the digest of the row's id.

        A dry run passes None, and is never in the control group: it would let a caller search for an id that is.
        """
        if not is_alert:
            return {ACTION: ALLOW, PROPENSITY: 1.0}
        is_control = row_key is not None and self._draw_uniform(row_key) < self.control_fraction
        return {ACTION: ALLOW if is_control else BLOCK, PROPENSITY: self.control_fraction}

    def _draw_uniform(self, row_key: str) -> float:
        digest = hmac.digest(self.secret.encode(), row_key.encode(), "sha256")
        return int.from_bytes(digest[:_DRAW_BYTES]) / (1 << 8 * _DRAW_BYTES)
