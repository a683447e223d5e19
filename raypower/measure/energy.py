"""One GPU's energy, and whose it is: from its counter, or else its power sensor, or else a guess.

A gap in the counter's readings is filled at once. When the counter is read again, it corrects that.
"""

import math
from typing import NamedTuple

from msgspec import Struct

# A power reading stands for the time since the last one, if that is no longer than this.
_LONGEST_SENSED_S = 30.0
# No draw is guessed for longer than this at a time. An idle node is read more often.
_LONGEST_GUESS_S = 1200.0
# A guess goes by the draw's mean over about this long, so that one dip does not decide it.
_MEAN_S = 30.0
# A reading of a counter can be this old, so two of them can be out of order by as much.
_OLDEST_READING_S = 15.0
# A counter that says that a GPU drew this many times its highest cap has jumped.
_MOST_OVERDRAW = 1.5
# A sensor's reading is in doubt by this share, and a guess by all of itself.
_SENSOR_DOUBT = 0.05
# A counter does not overrule a long run of sensor readings by more than this share.
_MOST_DISAGREEMENT = 0.15
_MOST_OPEN_SPANS = 8


class Readout(NamedTuple):
    """What a GPU's sensors say now. `most_w` is its highest cap."""

    counter_j: float | None = None
    power_w: float | None = None
    most_w: float = math.inf


class Charge(NamedTuple):
    """Energy for one user, over the `span_s` that ended `ago_s` ago.

    A correction has no `gpu_s`, and may be negative. `estimated_j` is the part that is guessed.
    `unread_s` is the time for which there is not even a guess.
    """

    user: str
    span_s: float
    gpu_s: float
    energy_j: float
    estimated_j: float = 0.0
    unread_s: float = 0.0
    ago_s: float = 0.0

    def part(self, share: float) -> "Charge":
        return self._replace(
            gpu_s=share * self.gpu_s,
            energy_j=share * self.energy_j,
            estimated_j=share * self.estimated_j,
            unread_s=share * self.unread_s,
        )


class _OpenSpan(Struct, array_like=True):
    """What one user was charged in a row, and the counter has not yet confirmed."""

    user: str
    span_s: float = 0.0
    energy_j: float = 0.0
    estimated_j: float = 0.0
    unread_s: float = 0.0
    # The time that had no reading, guessed or not.
    blind_s: float = 0.0


class GpuMeter(Struct, array_like=True):
    """The charges between two readings of a sound counter add up to its difference."""

    user: str
    # The user's usual draw on this GPU.
    mean_w: float | None = None
    # The counter's value up to which all is settled, and the spans since, oldest first.
    settled_j: float | None = None
    open_spans: list[_OpenSpan] = []
    # For how long it has had no reading at all.
    silent_s: float = 0.0

    def hand_over(self, user: str, power_w: float | None) -> None:
        if user != self.user:
            self.user = user
            self.mean_w = power_w

    def count(self, span_s: float, now: Readout, others_w: float | None = None) -> list[Charge]:
        """Charge the user for the last `span_s`. `others_w` is the draw of its other GPUs."""
        gained_j = self._gained_j(span_s, now)
        if gained_j is not None and not self.open_spans:
            charges = [Charge(self.user, span_s, span_s, gained_j)]
        else:
            charges = [self._fill(span_s, now.power_w, others_w)]
            if gained_j is not None:
                charges += _corrections(self.open_spans, gained_j)
        is_read = now.counter_j is not None or now.power_w is not None
        self.silent_s = 0.0 if is_read else self.silent_s + span_s
        if now.counter_j is not None:
            is_outdated = gained_j == 0
            self.settled_j = self.settled_j if is_outdated else now.counter_j
            self.open_spans = []
        if now.power_w is not None:
            before_w = self.mean_w or now.power_w
            weight = min(1.0, max(0.0, span_s) / _MEAN_S)
            self.mean_w = before_w + weight * (now.power_w - before_w)
        return charges

    def _gained_j(self, span_s: float, now: Readout) -> float | None:
        """None if the counter is missing, starts again, jumps, or runs at a wrong rate."""
        if now.counter_j is None or self.settled_j is None:
            return None
        gained_j = now.counter_j - self.settled_j
        since_s = span_s + sum(span.span_s for span in self.open_spans)
        is_sensed = since_s > _LONGEST_SENSED_S and not any(s.blind_s for s in self.open_spans)
        if self.open_spans and is_sensed and span_s <= _LONGEST_SENSED_S:
            sensed_j = sum(span.energy_j for span in self.open_spans) + span_s * (now.power_w or 0)
            if abs(gained_j - sensed_j) > _MOST_DISAGREEMENT * sensed_j:
                return None
        least_j = -now.most_w * _OLDEST_READING_S
        most_j = _MOST_OVERDRAW * now.most_w * (since_s + _OLDEST_READING_S)
        return max(0.0, gained_j) if least_j <= gained_j <= most_j else None

    def _fill(self, span_s: float, power_w: float | None, others_w: float | None) -> Charge:
        is_short = span_s <= _LONGEST_SENSED_S
        if is_short and power_w is not None:
            charge = Charge(self.user, span_s, span_s, power_w * span_s)
            self._keep_open(charge, blind_s=0.0)
            return charge
        # The other GPUs show what the job does just now, and this one's mean what it usually does.
        guess_w = (others_w if is_short else None) or self.mean_w or power_w or others_w
        left_s = _LONGEST_GUESS_S if others_w else max(0.0, _LONGEST_GUESS_S - self.silent_s)
        guessed_s = min(span_s, left_s) if guess_w else 0.0
        guess_j = (guess_w or 0.0) * guessed_s
        charge = Charge(self.user, span_s, span_s, guess_j, guess_j, span_s - guessed_s)
        self._keep_open(charge, blind_s=span_s)
        return charge

    def _keep_open(self, charge: Charge, blind_s: float) -> None:
        if self.settled_j is None:
            return
        if not self.open_spans or self.open_spans[-1].user != charge.user:
            self.open_spans.append(_OpenSpan(charge.user))
        if len(self.open_spans) > _MOST_OPEN_SPANS:
            self.settled_j += self.open_spans.pop(0).energy_j
        span = self.open_spans[-1]
        span.span_s += charge.span_s
        span.energy_j += charge.energy_j
        span.estimated_j += charge.estimated_j
        span.unread_s += charge.unread_s
        span.blind_s += blind_s


def _corrections(spans: list[_OpenSpan], counted_j: float) -> list[Charge]:
    """Share the difference from the counter among the spans, by how much each is in doubt."""
    missing_j = counted_j - sum(span.energy_j for span in spans)
    if missing_j >= 0:
        doubts = [span.blind_s + _SENSOR_DOUBT * span.span_s for span in spans]
    else:
        doubts = [span.estimated_j + _SENSOR_DOUBT * span.energy_j for span in spans]
    shares_j = _shared(missing_j, doubts)
    would_go_negative = any(-j > span.energy_j for j, span in zip(shares_j, spans, strict=True))
    if would_go_negative:
        shares_j = _shared(missing_j, [span.energy_j for span in spans])
    charges = []
    ago_s = 0.0
    for span, share_j in zip(reversed(spans), reversed(shares_j), strict=True):
        charges.append(
            Charge(span.user, span.span_s, 0.0, share_j, -span.estimated_j, -span.unread_s, ago_s)
        )
        ago_s += span.span_s
    return charges


def _shared(amount: float, weights: list[float]) -> list[float]:
    weights = [max(weight, 1e-9) for weight in weights]
    return [amount * weight / sum(weights) for weight in weights]
