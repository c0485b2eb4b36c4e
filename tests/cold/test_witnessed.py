import pytest

from tests.cold.helpers import go_cold, local_copies
from tests.evidence.helpers import ask, run
from tests.followers.helpers import drain
from tests.handover.helpers import check
from tests.support.site import message, numbered
from tests.witnessing.helpers import enrolled


@pytest.mark.long
def test_a_witness_catches_up_over_records_that_were_erased_and_went_cold(site, bucket, witness, authority):
    go_cold(site, bucket)
    site.configure(sink={"segment_bytes": 1}, retention={"rules": [{"subject": "events.test", "keep": "0s"}]})
    enrolled(site, witness, authority=authority, messages=[message(id="kept", subject="events.kept"), *numbered(700)])
    signers = site.settings["ledger"]
    site.configure(ledger={"witnesses": None, "timestamp_url": None})
    drain(site, numbered(1500))
    run(site, "retention apply", "--yes")
    run(site, "archive")
    assert not local_copies(site)

    site.configure(ledger=signers)
    drain(site)
    both = "--witness", witness.key, "--tsa-ca", authority.root
    assert ask(site, "verify", *both)["erased"] == 2200
    run(site, "prove", "--message-id", "kept", "-o", proof := site.directory / "proof")
    check(site, proof, *both)
