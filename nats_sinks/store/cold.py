"""What a kind of store may offer for moving its older parts to other storage."""

from abc import ABC, abstractmethod


class ColdTier(ABC):
    """The daemon gives it a thread and a retry loop of its own, so it never delays an ACK."""

    @abstractmethod
    def catch_up(self) -> None:
        """Upload what is sealed, and delete what is due, here and there. It is cheap if there is nothing to do."""

    @abstractmethod
    def stop(self) -> None:
        """Have `catch_up` return soon. It is called from another thread."""
