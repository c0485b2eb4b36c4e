import zipfile

from nats_sinks.store.plugins import open_store
from tests.evidence.helpers import invoke


def members(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def zipped(path, files, comment=b""):
    """`files` is pairs of a name and its content."""
    with zipfile.ZipFile(path, "w") as archive:
        archive.comment = comment
        for name, content in files:
            archive.writestr(name, content)
    return path


def check(site, path, *arguments, code=0):
    return invoke("verify-proof", path, "--key", site.state / "signing.pub", *arguments, code=code).stdout


def actions(site, store_name="default"):
    with open_store(site.config.for_store(store_name)) as store:
        return [notice.data for _, notice in store.reader().notices("action")]
