"""Counts each GPU's energy for whoever used it: a job, something unmanaged, or nobody."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import msgspec
from msgspec import Struct

from raypower.coordinator.nodes import NodeState, is_working
from raypower.coordinator.store import Member
from raypower.devices.interface import MOST_W
from raypower.measure.energy import Charge, GpuMeter, Readout
from raypower.protocol.ids import Owner, loan_id
from raypower.protocol.keeper import DeviceReport
from raypower.protocol.messages import WorkerGroup
from raypower.report.history.entries import IDLE, UNMANAGED, Use

# A job keeps a GPU for this long after its worker was last heard of, as when an agent restarts.
_JOB_SILENCE_S = 30.0
# A keeper's first readings take this long at most, and are waited for.
_FIRST_READING_S = 10.0
# A job's GPU that is not heard of for this long is forgotten, unless it is a member's.
_FORGET_S = 3600.0
# Charges whose spans differ by less than this are added up into one use.
_ALIKE_S = 60.0
# An idle GPU's draw does not rise by this share unless it has worked.
_IDLE_DRIFT = 0.5
_NO_JOB = (IDLE, UNMANAGED)


class _Place(Struct, array_like=True, frozen=True):
    group: str | None
    is_simulated: bool


class _Moment(Struct, array_like=True, frozen=True, gc=False):
    """A time by the coordinator's wall clock, and by the monotonic clock of one boot of a host.

    The host's is used where it can be, as no late message and no step of the wall clock upsets it.
    """

    wall_s: float
    boot: str
    host_s: float

    def since_s(self, earlier: "_Moment") -> float:
        if self.boot and self.boot == earlier.boot:
            return self.host_s - earlier.host_s
        return max(0.0, self.wall_s - earlier.wall_s)

    def is_before(self, other: "_Moment") -> bool:
        return self.since_s(other) < 0


class _Gpu(Struct, array_like=True):
    meter: GpuMeter
    place: _Place
    read: _Moment
    # The time after `read` that has been counted by a guess.
    guessed_s: float = 0.0
    # For how long no worker of its job has been heard of.
    unclaimed_s: float = 0.0


@dataclass
class Tally:
    """One user's energy since this coordinator started. A correction may lower it."""

    energy_j: float = 0.0
    estimated_j: float = 0.0
    gpu_s: float = 0.0
    unread_s: float = 0.0

    def add(self, charge: Charge) -> None:
        self.energy_j += charge.energy_j
        self.estimated_j += charge.estimated_j
        self.gpu_s += charge.gpu_s
        self.unread_s += charge.unread_s


@dataclass
class _Pending(Tally):
    start_s: float = math.inf
    end_s: float = -math.inf


class Metering:
    """A GPU is counted while a job has it, and at all times on a member of the budgets.

    It has one meter, however many Ray nodes report it. The time between two readings belongs to
    whoever had the GPU at the first.
    """

    def __init__(self, wall_clock: Callable[[], float]) -> None:
        self._wall_clock = wall_clock
        self._gpus: dict[str, _Gpu] = {}
        # When each was last counted, by the monotonic clock of this coordinator.
        self._counted_s: dict[str, float] = {}
        # Those of an earlier coordinator that have not been heard of since.
        self._inherited: set[str] = set()
        # By user, and whether its GPUs are simulated.
        self.tallies: dict[tuple[str, bool], Tally] = {}
        # By job: the mean draw of its GPUs on the node that last had a reading.
        self._job_draws_w: dict[str, float] = {}
        self._pending: dict[tuple[str, _Place, float, float], _Pending] = {}

    def on_report(
        self, node: NodeState, groups: Sequence[WorkerGroup], group: str | None, is_member: bool
    ) -> None:
        """Take the readings that a node has just sent. `group` is its rack."""
        now = _Moment(self._wall_clock(), node.boot, node.clock_s)
        place = _Place(group, node.is_simulated)
        running, ended = _jobs_by_gpu(groups)
        self._note_draws(node, running)
        loan = loan_id(node.key)
        for name, device in node.devices.items():
            job = running.get(name)
            gpu = self._gpus.get(name)
            if gpu is None and name != loan and (job or is_member):
                gpu = _Gpu(GpuMeter(job or _user_by_draw(device)), place, now)
                self._gpus[name] = gpu
            if gpu is None or now.is_before(gpu.read):
                continue
            charges = self._read(gpu, device, now, job, (name, gpu.meter.user) in ended)
            if not is_member:
                charges = [charge for charge in charges if charge.user not in _NO_JOB]
            self._book(charges, gpu.place, now.wall_s, is_tallied=name not in self._inherited)
            gpu.place = place
            if charges:
                self._counted_s[name] = node.heard_s
                self._inherited.discard(name)

    def catch_up(self, members: Iterable[Member], now_s: float) -> None:
        """Count the idle GPUs up to now by a guess, which their next reading corrects."""
        wall_s = self._wall_clock()
        counted = {name for member in members for name in member.most_w}
        for name, gpu in list(self._gpus.items()):
            silent_s = now_s - self._counted_s.setdefault(name, now_s)
            has_job = gpu.meter.user not in _NO_JOB
            if name not in counted and (not has_job or silent_s > _FORGET_S):
                del self._gpus[name]
                del self._counted_s[name]
                self._inherited.discard(name)
            elif not has_job and (gpu.guessed_s or silent_s > _FIRST_READING_S):
                charges = gpu.meter.count(silent_s, Readout())
                gpu.guessed_s += silent_s
                self._counted_s[name] = now_s
                self._book(charges, gpu.place, wall_s, is_tallied=name not in self._inherited)

    def saved(self) -> bytes:
        """Where every meter stands. It must be stored together with what `take_uses` gave."""
        return msgspec.msgpack.encode(self._gpus)

    def resume(self, saved: bytes) -> None:
        """Go on from an earlier coordinator's meters. Those that cannot be read start afresh."""
        with suppress(msgspec.DecodeError):
            self._gpus = msgspec.msgpack.decode(saved, type=dict[str, _Gpu])
            self._inherited = set(self._gpus)

    def keep_tallies_of(self, job_ids: Collection[str]) -> None:
        kept = {*job_ids, *_NO_JOB}
        self.tallies = {key: tally for key, tally in self.tallies.items() if key[0] in kept}
        self._job_draws_w = {job: w for job, w in self._job_draws_w.items() if job in kept}

    def take_uses(self) -> list[Use]:
        """All that has been counted since the last call."""
        uses = [
            Use(
                user=user,
                group=place.group,
                is_simulated=place.is_simulated,
                start_s=own.start_s,
                end_s=own.end_s,
                gpu_s=own.gpu_s,
                energy_j=own.energy_j,
                estimated_j=own.estimated_j,
                unread_gpu_s=own.unread_s,
            )
            for (user, place, _, _), own in self._pending.items()
        ]
        self._pending = {}
        return uses

    def _note_draws(self, node: NodeState, running: Mapping[str, str]) -> None:
        draws_w: dict[str, list[float]] = {}
        for name, job in running.items():
            power_w = node.device(name).telemetry.power_w
            if power_w is not None:
                draws_w.setdefault(job, []).append(power_w)
        for job, own_w in draws_w.items():
            self._job_draws_w[job] = sum(own_w) / len(own_w)

    def _read(
        self, gpu: _Gpu, device: DeviceReport, now: _Moment, job: str | None, has_ended: bool
    ) -> list[Charge]:
        """`job` runs on the GPU now. `has_ended`: its last user's worker is known to be gone."""
        meter = gpu.meter
        readout = _readout(device)
        others_w = self._job_draws_w.get(meter.user)
        span_s = now.since_s(gpu.read)
        is_missing = meter.user not in (*_NO_JOB, job) and not has_ended
        if is_missing and _is_held_for(device, meter.user):
            is_missing = False
            job = meter.user
        # What is left of the time for which a job that is missing keeps the GPU.
        grace_s = _JOB_SILENCE_S - gpu.unclaimed_s if is_missing else math.inf
        keeps_it = is_missing and span_s < grace_s
        user = job or (meter.user if keeps_it else _user_by_draw(device, meter.user))
        knows_nothing = not (readout.counter_j or readout.power_w or others_w or meter.mean_w)
        if knows_nothing and user == meter.user and span_s < _FIRST_READING_S:
            return []
        charges = []
        counted_s = gpu.guessed_s
        if span_s > grace_s + _JOB_SILENCE_S:
            # The job ended at some time in a long gap, and nothing says when.
            charges += meter.count(grace_s, Readout(), others_w)
            charges = [charge._replace(ago_s=span_s - grace_s) for charge in charges]
            meter.hand_over(UNMANAGED, readout.power_w)
            counted_s = grace_s
            others_w = None
        charges += meter.count(span_s - counted_s, readout, others_w)
        meter.hand_over(user, readout.power_w)
        gpu.unclaimed_s = gpu.unclaimed_s + span_s if keeps_it else 0.0
        gpu.read = now
        gpu.guessed_s = 0.0
        return [_for_hidden_work(charge, device) for charge in charges]

    def _book(self, charges: list[Charge], place: _Place, wall_s: float, is_tallied: bool) -> None:
        """What an earlier coordinator may have tallied goes only to the history."""
        for charge in charges:
            end_s = wall_s - max(0.0, charge.ago_s)
            key = (charge.user, place, charge.span_s // _ALIKE_S, charge.ago_s // _ALIKE_S)
            pending = self._pending.get(key) or self._pending.setdefault(key, _Pending())
            pending.add(charge)
            pending.start_s = min(pending.start_s, end_s - max(0.0, charge.span_s))
            pending.end_s = max(pending.end_s, end_s)
            if is_tallied:
                whose = (charge.user, place.is_simulated)
                (self.tallies.get(whose) or self.tallies.setdefault(whose, Tally())).add(charge)


def _jobs_by_gpu(groups: Sequence[WorkerGroup]) -> tuple[dict[str, str], set[tuple[str, str]]]:
    """The job that runs on each GPU, and the pairs of GPU and job whose worker has ended."""
    running = {}
    ended = set()
    for group in groups:
        for member in group.members:
            if member.device and member.ended:
                ended.add((member.device, group.job.id))
            elif member.device:
                running[member.device] = group.job.id
    return running, ended


def _readout(device: DeviceReport) -> Readout:
    """The keeper reads the counter at its own times, so it is brought up to the report's."""
    counter_j = device.telemetry.energy_j
    power_w = device.telemetry.power_w
    if counter_j is not None and power_w is not None:
        counter_j += power_w * device.age_s
    return Readout(counter_j, power_w, device.range_w[1] if device.range_w else MOST_W)


def _is_held_for(device: DeviceReport, job_id: str) -> bool:
    owner = Owner.parse(device.hold.owner) if device.hold else None
    return owner is not None and owner.job_id == job_id


def _user_by_draw(device: DeviceReport, before: str = IDLE) -> str:
    """For a GPU that no job has. With no reading, it goes on as it was."""
    if device.telemetry.power_w is None and before in _NO_JOB:
        return before
    return UNMANAGED if is_working(device, device.telemetry.power_w) else IDLE


def _for_hidden_work(charge: Charge, device: DeviceReport) -> Charge:
    """A GPU that was taken for idle between two visits may turn out to have worked."""
    is_long = charge.user == IDLE and charge.span_s > _JOB_SILENCE_S
    # A correction takes back the guess, so that is minus its `estimated_j`.
    is_surprise = charge.energy_j > _IDLE_DRIFT * -charge.estimated_j > 0
    if is_long and (is_surprise or is_working(device, charge.energy_j / charge.span_s)):
        return charge._replace(user=UNMANAGED)
    return charge
