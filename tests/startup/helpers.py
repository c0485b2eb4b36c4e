import ctypes
import os

_PR_CAPBSET_DROP, _CAP_DAC_OVERRIDE = 24, 1


def failures(site, **options):
    """The detail of each check of `test-sink` that failed, by name."""
    checks = site.json("test-sink", code=1, **options)["checks"]
    return {check["name"]: check["detail"] for check in checks if not check["ok"]}


def details(site, **options):
    return {check["name"]: check["detail"] for check in site.json("test-sink", **options)["checks"]}


def assert_both_refuse(site, cause, check="consumer"):
    assert cause in failures(site)[check]
    assert cause in site.cli("run", "--drain", code=1).stderr


def consumer_count(site):
    return site.api("STREAM.INFO.EVENTS")["state"]["consumer_count"]


def obey_file_modes():
    """For `preexec_fn`: makes a child of root meet a read-only file as any other user does."""
    if os.geteuid() == 0:
        assert ctypes.CDLL(None).prctl(_PR_CAPBSET_DROP, _CAP_DAC_OVERRIDE, 0, 0, 0) == 0
