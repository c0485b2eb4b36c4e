"""The file store."""

from nats_sinks.config.model import Config
from nats_sinks.errors import ConfigError
from nats_sinks.store.store import Store
from nats_sinks_file.log import FileLog
from nats_sinks_file.options import FileOptions
from nats_sinks_file.replica import FileReplica
from nats_sinks_file.storage import FileStorage


class FileStore(Store):
    Options = FileOptions

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        for key, path in ("state_directory", self.state.directory), ("key_file", self.state.key_file):
            if path.is_relative_to(self.options.directory):
                raise ConfigError(f"ledger.{key}: is inside sink.directory, which it must vouch for. Move it out.")

    def make_storage(self) -> FileStorage:
        return FileStorage(self.options.directory)

    def make_log(self) -> FileLog:
        return FileLog(self.config, self.options, self.make_storage())

    def make_replica(self) -> FileReplica:
        return FileReplica(self.options)
