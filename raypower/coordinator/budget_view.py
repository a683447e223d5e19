"""The budgets in `state()`: limits, caps, draw, and who lends what to whom."""

from collections import Counter
from collections.abc import Mapping, Sequence

from raypower.coordinator.administration import Administration
from raypower.coordinator.arbiter import Arbiter
from raypower.coordinator.levels import Level
from raypower.coordinator.nodes import UNKNOWN_DEVICE
from raypower.coordinator.tenants.training.job import Job
from raypower.protocol.ids import SIMULATED, loan_id
from raypower.protocol.keeper import DeviceReport
from raypower.report.fields import Fields

_MOST_LOANS = 16


def cluster_budgets(arbiter: Arbiter) -> list[Fields]:
    tree = arbiter.administration
    if tree is None:
        return []
    heard = sorted(arbiter.sites.values(), key=lambda site: site.heard_s)
    devices = {name: device for site in heard for name, device in site.devices.items()}
    unknown = _why_unknown(arbiter)
    return [_level(tree, level, devices, unknown) for level in tree.levels]


def _why_unknown(arbiter: Arbiter) -> list[str]:
    """Why the cluster and its groups may have more GPUs than are counted."""
    if arbiter.census is None:
        return ["the coordinator has not yet asked Ray for its nodes"]
    if awaited := arbiter.awaited():
        return [f"{len(awaited)} nodes have not yet listed their GPUs, such as {awaited[0][:8]}"]
    return []


def job_budgets(job: Job) -> list[Fields]:
    if not (job.steering and job.attempt):
        return []
    budgets, ranks = [], job.attempt.ranks
    for budget in job.steering.budgets:
        devices = [job.attempt.devices[index] for index in budget.gpus]
        nodes = [ranks[index].site.key.removesuffix(SIMULATED) for index in budget.gpus]
        shortfall_w = job.steering.shortfall_w(budget)
        why = "the job is paused" if job.is_frozen else "the cut has not been read back everywhere"
        sites = {ranks[index].site.key: ranks[index].site for index in budget.gpus}
        lent_w = -sum(site.device(loan_id(key)).cap_w or 0.0 for key, site in sites.items())
        loans = [{"from": "cpus", "to": "gpus", "watts": lent_w}] if lent_w else []
        budgets.append(
            {
                "level": "node" if budget.node else "job",
                "name": budget.node.removesuffix(SIMULATED) if budget.node else job.spec.id,
                "host": ranks[budget.gpus[0]].site.host if budget.node else None,
                **_use(budget.limit_w, None, devices),
                **_status(shortfall_w, [why] if shortfall_w else []),
                "loans": loans + _loans(nodes, devices),
            }
        )
    return budgets


def _level(
    tree: Administration, level: Level, known: Mapping[str, DeviceReport], unknown: list[str]
) -> Fields:
    devices = [known.get(name, UNKNOWN_DEVICE) for name in level.devices]
    shortfall_w = tree.shortfall_w(level)
    why = _why_short(tree, level) if shortfall_w else []
    if level.kind != "node":
        why += unknown
    if unread := [node for node in level.nodes if tree.members[node].unread]:
        why.append(
            f"{len(unread)} nodes have GPUs that cannot be read, such as {unread[0][:8]} "
            f"({tree.members[unread[0]].host}); run `raypower doctor` there"
        )
    is_node = level.kind == "node" and level.name
    use = _use(level.limit_w, level.overhead_w, devices)
    if unknown and not devices:
        use |= {"caps_w": None, "power_w": None}
    return {
        "level": level.kind,
        "name": level.name and level.name.removesuffix(SIMULATED),
        "host": tree.members[level.name].host if is_node and level.name else None,
        **use,
        **(
            _status(shortfall_w, why) if level.limit_w is not None else _status(0.0, [], "no-limit")
        ),
        "loans": _loans([tree.plan.job_of.get(name, "others") for name in level.devices], devices),
    }


def _use(
    limit_w: float | None, overhead_w: float | None, devices: Sequence[DeviceReport]
) -> Fields:
    caps_w = [device.cap_w for device in devices if device.cap_w is not None]
    power_w = [device.telemetry.power_w for device in devices if device.telemetry.power_w]
    return {
        "gpus": len(devices),
        "limit_w": None if limit_w is None else float(limit_w),
        "wall_limit_w": limit_w + overhead_w if limit_w is not None and overhead_w else None,
        "caps_w": float(sum(caps_w)) if len(caps_w) == len(devices) else None,
        "power_w": float(sum(power_w)) if len(power_w) == len(devices) else None,
    }


def _status(shortfall_w: float, why: list[str], otherwise: str = "in-force") -> Fields:
    return {
        "status": "pending" if why else otherwise,
        "shortfall_w": float(shortfall_w),
        "why": why,
    }


def _why_short(tree: Administration, level: Level) -> list[str]:
    least_w = sum(tree.plan.least_w.get(name, 0.0) for name in level.devices)
    if least_w <= (level.limit_w or 0.0):
        silent = {
            why for name in level.devices if "answer" in (why := tree.plan.stuck.get(name, ""))
        }
        return [
            "the cuts have not been read back everywhere",
            *(f"some GPUs {why}" for why in silent),
        ]
    stuck = Counter(tree.plan.stuck.get(name, "are at their floors") for name in level.devices)
    return [f"{count} GPUs {why}" for why, count in stuck.most_common(5)]


def _loans(parties: Sequence[str], devices: Sequence[DeviceReport]) -> list[Fields]:
    """Against an even split of the caps, those with less lend to those with more."""
    caps_w = [device.cap_w or 0.0 for device in devices]
    if len(set(parties)) < 2 or not all(caps_w):
        return []
    even_w, above_w = sum(caps_w) / len(caps_w), dict.fromkeys(parties, 0.0)
    for party, cap_w in zip(parties, caps_w, strict=True):
        above_w[party] += cap_w - even_w
    loans: list[Fields] = []
    while len(loans) < _MOST_LOANS:
        lender, borrower = (
            min(above_w, key=above_w.__getitem__),
            max(above_w, key=above_w.__getitem__),
        )
        if (watts := min(-above_w[lender], above_w[borrower])) < 1:
            break
        loans.append({"from": lender, "to": borrower, "watts": round(watts, 1)})
        above_w[lender] += watts
        above_w[borrower] -= watts
    return loans
