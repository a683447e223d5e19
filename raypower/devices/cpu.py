"""A host's CPU limits, in sysfs: RAPL, AMD's HSMP, and as a last resort cpufreq."""

import errno
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from raypower.devices.energy import EnergyCounter
from raypower.devices.interface import DeviceError, NoCpuControl, Unit, if_readable

PREFIX = "cpu-"
SYSFS_VARIABLE = "RAYPOWER_SYSFS"

# No limit is taken under this share of its value, whatever a job asks for.
_LOWEST_SHARE = 0.5
_PER_UNIT: dict[Unit, float] = {"W": 1e6, "MHz": 1e3}
_SETTLE_S = 0.1
_SHORTEST_METERING_S = 0.5
_LOCKED = "it is locked in the BIOS; turn off the power limit lock there"


def is_cpu(name: str) -> bool:
    return name.startswith(PREFIX)


def is_frequency(name: str) -> bool:
    return name.startswith(f"{PREFIX}freq-")


def sysfs() -> Path:
    return Path(os.environ.get(SYSFS_VARIABLE) or "/sys")


@dataclass(frozen=True)
class CpuLimit:
    """A `Setting`: one package's power, or the top frequency of one cpufreq policy."""

    id: str
    unit: Unit
    path: Path
    rated_path: Path | None = None

    def read(self) -> float:
        return _number(self.path) / _PER_UNIT[self.unit]

    def write(self, value: float) -> None:
        raw = round(value * _PER_UNIT[self.unit])
        try:
            self.path.write_text(f"{raw}\n")
        except OSError as error:
            cause = _LOCKED if error.errno == errno.ENODATA else error.strerror
            if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
                cause = f"{cause}; have an administrator run `raypower keeper --cpus` on the host"
            raise DeviceError(f"cannot write {self.path}: {cause}") from None
        # cpufreq applies a limit from a work queue, a moment after the write returns.
        deadline_s = time.monotonic() + _SETTLE_S
        while self.unit == "MHz" and _number(self.path) != raw and time.monotonic() < deadline_s:
            time.sleep(0.001)

    def span(self, found: float) -> tuple[float, float]:
        """The lowest value to write, and the highest at which the limit still binds.

        Firmware often leaves RAPL at thousands of watts. A cut from there frees none of them.
        """
        if self.unit == "W":
            rated = self.rated_path
            rated_uw = if_readable(lambda: _number(rated)) if rated else None
            top_w = min(found, rated_uw / 1e6) if rated_uw else found
            return top_w * _LOWEST_SHARE, top_w
        wanted_khz = max(
            found * 1e3 * _LOWEST_SHARE, _number(self.path.with_name("scaling_min_freq"))
        )
        # A driver with a table of frequencies rounds anything else.
        table = _text(self.path.with_name("scaling_available_frequencies")).split()
        steps_khz = [int(khz) for khz in table if khz.isdigit() and int(khz) >= wanted_khz]
        return min(min(steps_khz, default=round(wanted_khz)) / 1e3, found), found


class Cpus:
    def __init__(self, root: Path, clock: Callable[[], float] = time.monotonic) -> None:
        self.root = root
        self._clock = clock
        self._counters: dict[Path, EnergyCounter] = {}
        # (when, joules so far, watts until then)
        self._metered: tuple[float, float, float | None] | None = None
        self._opened: dict[str, CpuLimit] = {}

    def controls(self) -> list[CpuLimit]:
        """The limits through which watts can be freed. Raises `DeviceError` with why none can."""
        rapl = self._rapl()
        if rapl:
            for limit in rapl:
                # The kernel shows a locked limit as a disabled one.
                if _text(limit.path.with_name("enabled")) == "0":
                    raise NoCpuControl(
                        f"the RAPL limit in {limit.path.parent} is disabled, or locked in the BIOS",
                        "turn off the power limit lock there",
                    )
            return rapl
        hsmp = self._hsmp()
        if hsmp:
            return hsmp
        cpufreq = self._cpufreq()
        if not cpufreq:
            raise NoCpuControl(
                "no driver offers a CPU limit",
                "load one with `sudo modprobe intel_rapl_msr` "
                "(Intel) or `sudo modprobe amd_hsmp` (AMD). Virtual machines have none",
            )
        if not self._packages():
            raise NoCpuControl(
                "cpufreq could slow the CPUs, but no meter would show the watts freed",
                "load one with `sudo modprobe intel_rapl_msr`, which meters AMD's CPUs too",
            )
        return cpufreq

    def open(self, limit_id: str) -> CpuLimit:
        if limit_id not in self._opened:
            self._opened = {x.id: x for x in (*self._rapl(), *self._hsmp(), *self._cpufreq())}
        if limit_id not in self._opened:
            raise DeviceError(f"{self.root} has no limit {limit_id}")
        return self._opened[limit_id]

    def draw_w(self) -> float | None:
        """The packages' mean draw since the last call, from RAPL's energy counters."""
        now_s = self._clock()
        before = self._metered
        if before and now_s - before[0] < _SHORTEST_METERING_S:
            return before[2]
        totals_j = [self._energy_j(zone) for zone in self._packages()]
        if not totals_j or None in totals_j:
            self._metered = None
            return None
        total_j = sum(joules or 0.0 for joules in totals_j)
        draw_w = (total_j - before[1]) / (now_s - before[0]) if before else None
        self._metered = (now_s, total_j, draw_w)
        return draw_w

    def _energy_j(self, zone: Path) -> float | None:
        try:
            if zone not in self._counters:
                self._counters[zone] = EnergyCounter(_number(zone / "max_energy_range_uj") / 1e6)
            return self._counters[zone].count(_number(zone / "energy_uj") / 1e6)
        except DeviceError:
            return None

    def _packages(self) -> list[Path]:
        # The number says nothing: intel-rapl:1 can be the whole platform.
        zones = sorted(self.root.glob("class/powercap/intel-rapl:*"))
        return [zone for zone in zones if _text(zone / "name").startswith("package-")]

    def _rapl(self) -> list[CpuLimit]:
        return [
            CpuLimit(
                f"{PREFIX}rapl-{_text(zone / 'name')}",
                "W",
                name.with_name(name.name.replace("name", "power_limit_uw")),
                name.with_name(name.name.replace("name", "max_power_uw")),
            )
            for zone in self._packages()
            for name in zone.glob("constraint_*_name")
            if _text(name) == "long_term"
        ]

    def _hsmp(self) -> list[CpuLimit]:
        return [
            CpuLimit(f"{PREFIX}hsmp-{chip.name}", "W", chip / "power1_cap", chip / "power1_cap_max")
            for chip in sorted(self.root.glob("class/hwmon/hwmon*"))
            if _text(chip / "name") == "amd_hsmp_hwmon"
        ]

    def _cpufreq(self) -> list[CpuLimit]:
        paths = sorted(self.root.glob("devices/system/cpu/cpufreq/policy*/scaling_max_freq"))
        # The files of a policy whose CPUs are offline cannot be read.
        return [CpuLimit(f"{PREFIX}freq-{p.parent.name}", "MHz", p) for p in paths if _text(p)]


def _text(path: Path) -> str:
    try:
        return path.read_text().strip()
    except (OSError, UnicodeError):
        return ""


def _number(path: Path) -> int:
    try:
        return int(path.read_text())
    except OSError as error:
        raise DeviceError(f"cannot read {path}: {error.strerror}") from None
    except ValueError:
        raise DeviceError(f"{path} does not hold a number") from None
