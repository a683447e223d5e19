"""The CPUs' limits as one device, whose cap is minus the watts that they lend to the GPUs."""

import math

from raypower.devices import cpu
from raypower.devices.host import Host
from raypower.devices.interface import DeviceError, if_readable
from raypower.keeper.holds import Holds
from raypower.keeper.journal import Entry
from raypower.keeper.sensors import Sensors
from raypower.protocol.keeper import DeviceReport, Hold

# cpufreq promises no wattage, so how much it can free is known only afterwards.
_CPUFREQ_MOST_W = 1000.0


class Loan:
    """A power limit lends what it is lowered by. cpufreq lends what the meter shows it saved."""

    def __init__(self, holds: Holds, host: Host, sensors: Sensors) -> None:
        self._holds = holds
        self._cpus = host.cpus
        self._sensors = sensors
        self._asked_w = 0.0
        self._draw_before_w: float | None = None

    @property
    def entries(self) -> dict[str, Entry]:
        return {name: entry for name, entry in self._holds.entries.items() if cpu.is_cpu(name)}

    def claim(self, session: str, owner: str) -> None:
        held = self.entries
        if held:
            if any((e.session, e.owner, e.ended) != (session, owner, False) for e in held.values()):
                raise DeviceError("they are held for another job")
            return
        entries = {}
        for limit in self._cpus.controls():
            found = limit.read()
            floor, ceiling = limit.span(found)
            entries[limit.id] = Entry(
                session=session,
                owner=owner,
                found=found,
                floor=floor,
                ceiling=ceiling,
                target=found,
            )
        self._holds.commit(entries)
        try:
            for name, entry in entries.items():
                self._cpus.open(name).write(entry.found)
        except DeviceError:
            self._holds.insist(dict.fromkeys(entries))
            raise
        self._sensors.meters_cpus = not self._is_in_watts()

    def aimed(self, session: str, owner: str, cap_w: float) -> dict[str, Entry]:
        """The entries that would lend `-cap_w`."""
        entries = {
            name: entry
            for name, entry in self.entries.items()
            if (entry.session, entry.owner, entry.ended) == (session, owner, False)
        }
        if not entries:
            return {}
        if not self._asked_w:
            self._draw_before_w = self._sensors.cpu_draw_w
        self._asked_w = max(0.0, -cap_w)
        if not self._is_in_watts():
            lends = self._asked_w and self._draw_before_w is not None
            self._asked_w *= bool(lends)
            return {name: e.aimed_at(e.floor if lends else e.found) for name, e in entries.items()}
        share = self._asked_w / max(1.0, sum(e.ceiling - e.floor for e in entries.values()))
        return {
            name: e.aimed_at(
                max(e.floor, math.floor(e.ceiling - share * (e.ceiling - e.floor) + 1e-9))
                if share
                else e.found
            )
            for name, e in entries.items()
        }

    def report(self, session: str) -> DeviceReport | None:
        entries = {name: e for name, e in self.entries.items() if e.session == session}
        if not entries:
            return None
        highest = {}
        for name, entry in entries.items():
            value = if_readable(lambda: self._cpus.open(name).read())  # noqa: B023
            self._holds.check(name, value)
            highest[name] = max(value or entry.found, entry.target, *entry.earlier)
        if self._is_in_watts():
            most_w = sum(e.ceiling - e.floor for e in entries.values())
            lent_w = sum(max(0.0, e.ceiling - highest[name]) for name, e in entries.items())
        else:
            most_w = _CPUFREQ_MOST_W
            lent_w = 0.0
            now_w = self._sensors.cpu_draw_w
            before_w = self._draw_before_w
            if now_w and before_w and all(highest[n] <= e.floor for n, e in entries.items()):
                lent_w = min(self._asked_w, max(0, math.floor(before_w - now_w)))
        hold = Hold(
            owner=next(iter(entries.values())).owner,
            found_w=0.0,
            floor_w=-math.floor(most_w),
            ceiling_w=0.0,
            high_w=-lent_w,
            lost=any(entry.lost for entry in entries.values()),
        )
        error = next((self._holds.errors[n] for n in entries if n in self._holds.errors), None)
        return DeviceReport(cap_w=-lent_w, range_w=(hold.floor_w, 0.0), hold=hold, error=error)

    def _is_in_watts(self) -> bool:
        return not any(cpu.is_frequency(name) for name in self.entries)
