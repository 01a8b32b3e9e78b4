"""Screening flags. They say which case to look at first; they never diagnose."""

from collections.abc import Container

from agent.cases.differential import Differential, percent_interval
from agent.config.cases import ScreeningSettings
from agent.messages.schema import Flag

# The share of healthy cases that stray labels alone may make `positive`.
FALSE_ALARMS = 0.02


# For each flag of a class that healthy blood lacks: the class, and the setting with its threshold.
FINDINGS = {
    "any_blast": ("blast", None),
    "blast_excess": ("blast", "blast_percent"),
    "reactive_lymphocytes": ("reactive_lymphocyte", "reactive_lymphocyte_percent"),
    "immature_granulocytes": ("immature_granulocyte", "immature_granulocyte_percent"),
    "erythroblasts": ("erythroblast", "erythroblasts_per_100_wbc"),
}


def screen(
    differential: Differential,
    calibrated: Container[str],
    settings: ScreeningSettings,
    lost_captures: int = 0,
) -> dict[str, Flag]:
    enough = differential.wbc_count >= settings.min_cells

    def flag(name: str, positive: bool, possible: bool) -> Flag:
        if positive:
            return "positive"
        if possible:
            return "possible"
        return "negative" if enough and name in calibrated and not lost_captures else "not_assessed"

    flags = {}
    for key, (name, setting) in FINDINGS.items():
        threshold = getattr(settings, setting) if setting else 0.0
        flags[key] = flag(name, *_reaches(differential, name, threshold, settings.stray_percent))
    for name, (low, high) in settings.reference_ranges.items():
        fewest, most = differential.settled[name], differential.conceivable[name]
        total = differential.wbc_count
        # A healthy count strays outside its range by chance, so `positive` needs the whole
        # interval outside, however the pending cells turn out.
        flags[f"{name}_high"] = flag(
            name,
            percent_interval(fewest, total)[0] > high,
            enough and differential.per_100(most) > high,
        )
        if low > 0:
            flags[f"{name}_low"] = flag(
                name,
                percent_interval(min(most, total), total)[1] < low,
                enough and differential.per_100(differential.counts[name]) < low,
            )
    return flags


def _reaches(
    differential: Differential, name: str, threshold: float, stray_percent: float
) -> tuple[bool, bool]:
    """Whether a class surely, and whether it possibly, reaches `threshold` per 100 leukocytes."""
    from scipy.special import bdtrc

    def reached(count: int) -> bool:
        return count > 0 and differential.per_100(count) >= threshold

    settled = differential.settled[name]
    cells = max(differential.wbc_count, settled)
    # A person's word needs no such test: only the model makes stray labels.
    beyond_strays = reached(settled) and bdtrc(settled - 1, cells, stray_percent / 100) <= (
        FALSE_ALARMS
    )
    surely = bool(beyond_strays) or reached(differential.confirmed[name])
    return surely, reached(differential.conceivable[name])
