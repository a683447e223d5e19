"""What a run's caps did, by the best evidence that its record has."""

import functools
from typing import NamedTuple

from raypower.measure.saving import Saving
from raypower.report.before_after import before_and_after
from raypower.report.fields import Fields
from raypower.report.record import Findings, Record
from raypower.report.wording import count, describe_changes, describe_saving


class Result(NamedTuple):
    """`energy_change` is that of a step under the tuned caps, where no `saving` stands for it."""

    changes: Fields
    text: str
    saving: Fields | None = None
    energy_change: float | None = None


def find_result(record: Record) -> Result | None:
    """None if the record has no evidence on what the caps did."""
    label = " (simulated)" if record.header.simulated else ""
    proof = _from_proof(record, label)
    saving = total_saving(record)
    if saving:
        return _from_saving(record, saving, proof, label)
    if measures_saving(record):
        return proof and proof._replace(energy_change=None)
    return proof or _from_before_and_after(record, label)


def measures_saving(record: Record) -> bool:
    """Whether it ran `gpu-red`, under a release that measures the saving of that."""
    return any(f.mode == "gpu-red" and f.since_s is not None for f in record.findings)


def total_saving(record: Record) -> Fields | None:
    parts = [Saving.from_fields(last.saving) for last in _last_of_each_part(record) if last.saving]
    return functools.reduce(Saving.plus, parts, Saving()).fields()


def _last_of_each_part(record: Record) -> list[Findings]:
    """Each coordinator counts from zero, and stamps its findings with its own `since_s`."""
    return list({findings.since_s: findings for findings in record.findings}.values())


def _from_saving(record: Record, fields: Fields, proof: Result | None, label: str) -> Result:
    saving = Saving.from_fields(fields)
    changes = {
        "speed": fields["speed"],
        "power": fields["power"],
        "energy": saving.energy.as_change(),
        "pairs": 0,
        "proven": not fields["inconclusive"],
    }
    text = f"By {count(saving.blocks, 'baseline block')}{label}: {describe_saving(fields)}."
    if proof:
        changes = proof.changes | {"proven": proof.changes["proven"] and changes["proven"]}
        text += f" That is with the proof's blocks, which save nothing. {proof.text}"
    else:
        text += f" Over the whole run: {describe_changes(changes | {'energy': None})}."
    if any(last.tuned and not last.saving for last in _last_of_each_part(record)):
        text += " The coordinator was restarted, and a part of the run with no block is left out."
    return Result(changes, text, saving=fields)


def _from_proof(record: Record, label: str) -> Result | None:
    last = record.findings[-1] if record.findings else None
    if not (last and last.proof and last.proof["speed"]):
        return None
    changes = {key: last.proof[key] for key in ("speed", "power", "energy", "pairs")}
    aim = _aim(last.mode)
    interval = changes[aim]
    changes["proven"] = bool(interval) and not interval["low"] <= 0 <= interval["high"]
    parts = describe_changes(changes)
    text = f"Over {changes['pairs']} pairs of blocks, with 95% intervals{label}: {parts}."
    if not changes["proven"]:
        why = "its interval includes zero" if interval else "there are too few power readings"
        text += f" The change in {aim} is inconclusive, as {why}."
    energy = changes["energy"]
    is_clear = energy and not energy["low"] <= 0 <= energy["high"]
    return Result(changes, text, energy_change=energy["change"] if is_clear else None)


def _from_before_and_after(record: Record, label: str) -> Result | None:
    found = before_and_after(record)
    if found is None:
        return None
    changes, clear = found
    aim = _aim(record.findings[-1].mode if record.findings else "observe")
    text = f"Before against after{label}: {describe_changes(changes)}."
    if changes[aim] and aim not in clear:
        text += f" The change in {aim} is inconclusive, as noise could explain it."
    is_proving = record.header.settings.get("prove")
    remedy = "the run was too short for one" if is_proving else "set prove=True for one"
    text += f" That is no proof; {remedy}."
    energy_change = changes["energy"]["change"] if "energy" in clear else None
    return Result(changes, text, energy_change=energy_change)


def _aim(mode: str) -> str:
    """The change that a mode is there to make."""
    return "speed" if mode in ("gpu-realloc", "cpu-slosh") else "energy"
