import hmac
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import binomtest

from agent.cases.differential import Differential, Tally, percent_interval
from agent.cases.naming import CaseNamer
from agent.cases.screening import screen
from agent.cases.store import CaseStore
from agent.config import Config
from agent.config.cases import CaseSettings, ScreeningSettings
from agent.errors import UserError
from agent.messages.schema import LEUKOCYTES
from agent.models.classes import PARENTS, REPORTED, reported_class
from agent.store.messages import MessageStore
from harness.builders import cell

seeded = settings(derandomize=True, deadline=None, max_examples=60)
labels = st.sampled_from([*REPORTED, *PARENTS])
cells = st.builds(cell, label=labels, could_be=st.lists(labels, max_size=2), review=st.booleans())
HEALTHY = {"neutrophil": 120, "lymphocyte": 60, "monocyte": 12, "eosinophil": 6, "basophil": 2}


def tally_of(counts, *more, **options):
    tally = Tally()
    for label, count in counts.items():
        tally.add(cell(label=label, **options), count)
    for one in more:
        tally.add(one)
    return tally


def flags_of(tally, calibrated=REPORTED):
    return screen(Differential(tally), calibrated, ScreeningSettings())


@seeded
@given(st.lists(cells, max_size=40), st.lists(cells, max_size=5))
def test_the_differential_counts_leukocytes_only(kept, removed):
    tally = tally_of({}, *removed, *kept)
    for one in removed:
        tally.remove(one)
    differential = Differential(Tally.model_validate_json(tally.model_dump_json()))
    expected = Counter(reported_class(one.label) for one in kept)
    assert differential.wbc_count == sum(expected[name] for name in LEUKOCYTES)
    shares = differential.percentages()
    total = sum(shares[f"{name}_percent"] for name in LEUKOCYTES)
    assert total == pytest.approx(100 if differential.wbc_count else 0, abs=0.05)
    for name in LEUKOCYTES:
        low, share, high = (shares[f"{name}_percent{end}"] for end in ("_low", "", "_high"))
        assert 0 <= low <= share <= high <= 100
        assert share * differential.wbc_count / 100 == pytest.approx(expected[name], abs=0.01)


@seeded
@given(st.integers(1, 500).flatmap(lambda n: st.tuples(st.integers(0, n), st.just(n))))
def test_intervals_are_clopper_pearson(draw):
    reference = binomtest(*draw).proportion_ci(method="exact")
    assert percent_interval(*draw) == pytest.approx((100 * reference.low, 100 * reference.high))


@seeded
@given(st.lists(cells, max_size=20), cells, st.booleans(), st.booleans())
def test_one_possible_blast_is_never_negative(others, one, calibrated, held):
    blast = cell(label=one.label, could_be=["myeloblast"], standing="held" if held else "counted")
    for suspect in (blast, cell(label="blast")):
        flags = flags_of(tally_of(HEALTHY, suspect, *others), REPORTED if calibrated else ())
        assert flags["any_blast"] in ("possible", "positive")


def test_not_assessed_replaces_only_negative():
    assert set(flags_of(tally_of(HEALTHY)).values()) == {"negative"}
    assert set(flags_of(tally_of(HEALTHY), ()).values()) == {"not_assessed"}
    assert flags_of(tally_of({"neutrophil": 20}))["any_blast"] == "not_assessed"
    assert set(flags_of(Tally()).values()) == {"not_assessed"}
    five_classes = flags_of(tally_of(HEALTHY), HEALTHY)
    assert (five_classes["any_blast"], five_classes["monocyte_high"]) == (
        "not_assessed",
        "negative",
    )
    assert flags_of(tally_of({"blast": 20}, review=True), ())["blast_excess"] == "possible"
    assert flags_of(tally_of({"blast": 20}), ())["blast_excess"] == "positive"


@pytest.mark.parametrize(
    ("flag", "label", "below", "at"),
    [
        ("reactive_lymphocytes", "reactive_lymphocyte", 5, 6),
        ("immature_granulocytes", "myelocyte", 3, 4),
        ("blast_excess", "myeloblast", 39, 40),
        ("erythroblasts", "erythroblast", 5, 6),
    ],
)
def test_thresholds_in_a_200_cell_case(flag, label, below, at):
    def prediction(count, *more):
        rest = 200 - len(more) - (0 if label == "erythroblast" else count)
        return flags_of(tally_of({label: count, "neutrophil": rest}, *more))[flag]

    assert prediction(below) == "negative"
    assert prediction(below, cell(could_be=[label])) == "possible"
    assert prediction(at) == "positive"


def test_reference_ranges():
    flags = flags_of(tally_of({"neutrophil": 40, "lymphocyte": 140, "monocyte": 20}))
    assert (flags["neutrophil_low"], flags["lymphocyte_high"]) == ("positive", "positive")
    assert (flags["monocyte_high"], flags["lymphocyte_low"]) == ("possible", "negative")


def test_stray_labels_leave_healthy_cases_unflagged_but_a_confirmed_blast_is_positive():
    shares = np.array([*HEALTHY.values(), 0]) / 200 * 0.995 + [0, 0, 0, 0, 0, 0.005]
    draws = np.random.default_rng(1).multinomial(200, shares, 1000).tolist()
    flags = [flags_of(tally_of(dict(zip([*HEALTHY, "blast"], d, strict=True)))) for d in draws]
    for name in flags[0]:
        assert np.mean([case[name] == "positive" for case in flags]) <= 0.025
    confirmed = cell(label="blast", reviewed_by="ana")
    assert flags_of(tally_of(HEALTHY, confirmed))["any_blast"] == "positive"


def test_smudge_cells_count_as_lymphocytes_only_by_policy():
    tally = tally_of({"lymphocyte": 3, "smudge": 2})
    assert Differential(tally).wbc_count == 3
    assert Differential(tally, smudge_as_lymphocyte=True).counts["lymphocyte"] == 5


def test_a_case_completes_at_its_target_and_late_cells_revise_it(database):
    book = CaseStore(database, MessageStore(database), Config(cases={"target_count": 2}))
    states = []
    for index, label in enumerate(["monocyte", "erythroblast", "platelet", "blast", "blast"]):
        with book.revising() as issued:
            book.put_cell(cell(str(index), label, review=label == "blast"), "case:A")
        states.append((issued[0].revision, issued[0].state, issued[0].wbc_count))
    assert states == [
        *[(revision, "open", 1) for revision in (1, 2, 3)],
        (4, "complete", 2),
        (5, "complete", 3),
    ]
    assert (issued[0].pending_review, issued[0].erythroblasts_per_100_wbc) == (2, 33.33)


@pytest.mark.parametrize(
    "folder",
    [
        *["", "2025-03-14", "20250314", "14.03.2025", "3-14-25", "2025/03/14", "2025_03_14"],
        *["14 Mar 2025", "March 14, 2025", "14MAR2025", "2025年3月14日", "2025-03", "14032025"],
        *["camera/2025-03-14", "DCIM/100CANON"],
    ],
)
def test_shared_folders_are_no_case(folder):
    assert CaseNamer(CaseSettings())(f"{folder}/a.jpg".lstrip("/")).case_id is None


@pytest.mark.parametrize(
    "folder",
    ["2025-03-14/P17", "2025-03-14 Doe", "12345678", "2025-0042", "7", "H25-1", "May", "é +#/血"],
)
def test_other_folders_are_cases(folder):
    assert CaseNamer(CaseSettings())(f"{folder}/a.jpg").case_id == folder


def test_a_pattern_goes_before_the_folder():
    name = CaseNamer(CaseSettings(pattern=r"^(?P<case>H\d+)_"))
    paths = ["2025-03-14/H17_1.jpg", "x/H17_2.jpg", "x/3.jpg", "4.jpg"]
    assert [name(path).case_id for path in paths] == ["H17", "H17", "x", None]


def test_pseudonyms_are_keyed(tmp_path):
    key = tmp_path / "key"
    key.write_text("k" * 32 + "\n")
    name = CaseNamer(CaseSettings(pseudonym_key_file=key))("Doe/Doe 1.JPG")
    assert name.case_id == hmac.new(b"k" * 32, b"Doe", "sha256").hexdigest()[:20]
    assert name.capture.startswith(f"{name.case_id}/") and "Doe" not in name.capture
    key.write_text("short")
    with pytest.raises(UserError, match="pseudonym_key_file"):
        CaseNamer(CaseSettings(pseudonym_key_file=key))


def test_a_case_that_has_lost_a_capture_rules_nothing_out():
    counts = Counter(neutrophil=120, lymphocyte=65, monocyte=15)
    whole, lossy = (
        screen(Differential(Tally(labels=counts)), REPORTED, ScreeningSettings(), lost)
        for lost in (0, 1)
    )
    assert (set(whole.values()), set(lossy.values())) == ({"negative"}, {"not_assessed"})
