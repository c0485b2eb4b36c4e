"""The three answers that open the report. None claims more than was checked."""

from typing import Literal, NamedTuple

from nats_sinks.audit.report.facts import Facts
from nats_sinks.audit.report.wording import counted
from nats_sinks.audit.verify import NO_EARLIER_CHECKPOINT

Tone = Literal["good", "unsure", "bad"]
Answer = tuple[Tone, str, str]


class Verdict(NamedTuple):
    id: str
    question: str
    tone: Tone
    answer: str
    why: str


def verdicts(facts: Facts) -> list[Verdict]:
    answers = _changed(facts), _missing(facts), _deleted(facts)
    if facts.out_of_reach and facts.verification.ok and not facts.unreadable:
        unsaid: Answer = "unsure", "It cannot be said", "Not every store could be read."
        answers = ("bad", "A store could not be checked", " ".join(facts.out_of_reach)), unsaid, unsaid
    return [
        Verdict("changed", "Has anything been changed?", *answers[0]),
        Verdict("missing", "Is anything missing?", *answers[1]),
        Verdict("deleted", "Did deletion follow the rules?", *answers[2]),
    ]


def _changed(facts: Facts) -> Answer:
    result = facts.verification
    if not facts.intact:
        faults = counted(len(result.faults) + result.faults_not_listed or len(facts.unreadable), "fault")
        why = f"The check found {faults}. Do not rely on these records until that is explained."
        return "bad", "The records fail their check", why
    why = f"The digital signatures match for {counted(result.records, 'record')}."
    if result.discontinuities:
        breaks = counted(len(result.discontinuities), "break")
        return "unsure", f"The history has {breaks}", f"{why} An operator went on after a restore or a lost key."
    if NO_EARLIER_CHECKPOINT in result.notes:
        why += " With no earlier checkpoint to compare, records cut off the end would not show."
        return "unsure", "No change found", why
    return "good", "Nothing was changed", f"{why} None was edited, removed, moved or added."


def _missing(facts: Facts) -> Answer:
    found = facts.coverage
    if found is None or not facts.intact:
        some = f" The count gives {found['missing']:,} missing." if found and found["missing"] else ""
        return "unsure", "It cannot be said", f"Records that fail their check allow no reliable count.{some}"
    new = [loss for loss in found["losses"] if not loss["accepted"]]
    if count := sum(loss["count"] for loss in new if loss["exact"]):
        lost = counted(count, "message is", "messages are")
        is_all = found["missing_is_exact"] and found["loss_count"] == len(found["losses"])
        answer = f"{lost} missing" if is_all else f"At least {lost} missing"
        return "bad", answer, "The stream dropped data before it could be stored, and there is no copy here."
    if new:
        return "bad", "Messages may be missing", "The stream lost data that was not read, and some may have been ours."
    if found["passed_over"]:
        answer = f"{counted(found['passed_over'], 'message was', 'messages were')} passed over"
        return "bad", answer, "They are still in the stream. The daemon fetches them when it next runs."
    if found["unchecked"]:
        return "bad", "It could not be checked", "The stream could not be examined: see Coverage."
    also = ""
    if waiting := found["pending"]:
        also += f" {counted(waiting, 'message is', 'messages are')} in the stream and not yet stored."
    if found["unknown"]:
        also += f" The fate of {counted(found['unknown'], 'message')} is unknown."
    if gappy := found["producers_with_gaps"]:
        also += f" There are gaps in the data of {counted(gappy, 'producer')}."
    if found["losses"]:
        answer = f"{counted(found['loss_count'], 'loss was', 'losses were')} accepted"
        return "unsure", answer, f"Coverage says by whom and why. No other is known.{also}"
    if not found["missing_is_exact"]:
        return "unsure", "None known to be missing", f"Not everything could be checked: see Coverage.{also}"
    if gappy:
        return "unsure", "The stream lost nothing", also.strip()
    return "good", "Nothing is missing", f"Every message since custody began is accounted for.{also}"


def _deleted(facts: Facts) -> Answer:
    if not facts.intact:
        return "unsure", "It cannot be said", "Where records fail their check, one may be gone without a receipt."
    active = sum(hold["state"] == "active" for hold in facts.holds)
    holds = f" {counted(active, 'hold protects', 'holds protect')} records from deletion." if active else ""
    if facts.overdue or facts.verification.erasing:
        overdue = counted(facts.overdue or facts.verification.erasing, "record is", "records are")
        why = "They have outlived their rule, or their erasure was interrupted, and nothing keeps them."
        return "unsure", f"{overdue} overdue", why + holds
    if facts.needs_review:
        return "unsure", "The holds need a review", f"The store lost entries, and holds may be among them.{holds}"
    if erased := facts.coverage and facts.coverage["erased"]:
        why = f"Each has a signed receipt that names the retention rule or the request.{holds}"
        return "good", f"{counted(erased, 'record')} deleted by the rules", why
    return "good", "Nothing was deleted", f"No record has been erased.{holds}"
