"""The file store."""

from nats_sinks.config.model import Config
from nats_sinks.errors import ConfigError
from nats_sinks.store.store import Store
from nats_sinks_file.cold.artifacts import ColdArtifacts
from nats_sinks_file.cold.tier import FileColdTier
from nats_sinks_file.log import FileLog
from nats_sinks_file.options import FileOptions
from nats_sinks_file.replica import FileReplica
from nats_sinks_file.storage import FileStorage


class FileStore(Store):
    Options = FileOptions
    storage: FileStorage

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        for key, path in ("state_directory", self.state.directory), ("key_file", self.state.key_file):
            if path.is_relative_to(self.options.directory):
                raise ConfigError(f"ledger.{key}: is inside sink.directory, which it must vouch for. Move it out.")
        folder = self.storage.folder
        folder.bucket_may_stand_in = not config.is_replica  # A follower uploads nothing, so that would be another's.
        if folder.bucket and config.artifacts:
            self.artifacts = ColdArtifacts(config.artifacts.directory, folder.path, folder.bucket)

    def make_storage(self) -> FileStorage:
        return FileStorage(self.options)

    def cold_place(self) -> str | None:
        cold = self.options.cold
        return f"{cold.url} {(cold.endpoint_url or '').rstrip('/')}" if cold else None

    def ignore_cold_copy(self) -> None:
        self.storage.folder.bucket_may_stand_in = False

    def make_log(self) -> FileLog:
        self.ignore_cold_copy()
        return FileLog(self.config, self.options, self.make_storage())

    def make_replica(self) -> FileReplica:
        return FileReplica(self.options)

    def make_cold_tier(self) -> FileColdTier | None:
        if tier := FileColdTier.of(self.config, self.options):
            tier.spares_fetched = True
        return tier
