"""What passes between the real Oracle driver and the rig."""

from pathlib import Path

from cryptography.hazmat.primitives import serialization

from nats_sinks.admission.admit import Admission
from nats_sinks.records.envelope import Delivery
from nats_sinks.store.plugins import open_store
from tests.consumer.credentials import self_signed
from tests.support.oracle_rig import Mirror
from tests.support.site import message, numbered


def test_a_clean_batch_takes_at_most_three_round_trips(oracle_site, monkeypatch):
    monkeypatch.setattr("nats_sinks_sql.oracle.OracleSession.lease_renewal_seconds", 600)

    def batch(first):
        sent = {
            n: message(b'"%s"' % (b"x" * 254), id=f"m-{n}", metadata={"track_id": "T"})
            for n in range(first, first + 100)
        }
        return [admit(Delivery(*each, "EVENTS", n, n, "custody", n, n)) for n, each in sent.items()]

    admit = Admission(oracle_site.config).admit
    with oracle_site.proxied() as proxy, open_store(oracle_site.config) as store:
        store.start()
        store.write_batch(batch(1))
        before = proxy.round_trips
        assert not store.write_batch(batch(101))
        assert 1 <= proxy.round_trips - before <= 3
    assert oracle_site.sql("SELECT COUNT(*) FROM {T} WHERE STATUS = 'stored'") == [(200,)]


def test_a_wallet_logs_in_with_mutual_tls(oracle_site, tmp_path):
    database = oracle_site.database
    database.require_private()
    (certificate, key), (client, client_key) = self_signed(tmp_path, "127.0.0.1"), self_signed(tmp_path, "client")
    locked = serialization.load_pem_private_key(Path(client_key).read_bytes(), None).private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.PKCS8,
        serialization.BestAvailableEncryption(b"wallet-s3cret"),
    )
    (wallet := tmp_path / "wallet").mkdir()
    (wallet / "ewallet.pem").write_bytes(locked + Path(client).read_bytes() + Path(certificate).read_bytes())
    tls = ["--tls-cert", certificate, "--tls-key", key, "--tls-ca", client]
    with Mirror(database.server, database.user, database.password, *tls) as mirror:
        address = f"(ADDRESS=(PROTOCOL=tcps)(HOST=127.0.0.1)(PORT={mirror.port}))"
        (wallet / "tnsnames.ora").write_text(
            f"adb_high = (DESCRIPTION={address}(CONNECT_DATA=(SERVICE_NAME=FREEPDB1)))"
        )
        folders = {"config_dir": str(wallet), "wallet_location": str(wallet)}
        oracle_site.configure(sink={"dsn": "adb_high", **folders, "wallet_password": "wallet-s3cret"})
        oracle_site.drain(numbered(3))
        assert oracle_site.wire() == numbered(3)
        assert "s3cret" not in oracle_site.cli("show-effective-config").stdout
        oracle_site.configure(sink={"wallet_password": "wrong-s3cret"})
        assert "s3cret" not in oracle_site.cli("test-sink", code=1).stderr
