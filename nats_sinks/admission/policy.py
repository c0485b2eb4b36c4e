"""What a store requires of a message, and what content it must never hold."""

from collections.abc import Callable, Sequence
from typing import Any

from nats_sinks.admission.findings import as_id
from nats_sinks.admission.profile import Profile
from nats_sinks.config.protection import PolicyRule
from nats_sinks.errors import Rejection
from nats_sinks.records.envelope import NatsEnvelope

EXCLUDED = "policy_excluded"
"""The reason on a record that holds nothing of its message."""


def markings_of(envelope: NatsEnvelope) -> tuple[str | None, str | None, str | None]:
    """Return the classification, the tenant and the region. Each is None if it is missing or ambiguous."""
    metadata = {} if "mission_metadata" in envelope.ambiguous else envelope.mission_metadata or {}
    classification = None if "classification" in envelope.ambiguous else envelope.classification
    return classification, as_id(metadata.get("tenant")), as_id(metadata.get("region"))


def exclusion(rules: Sequence[PolicyRule], envelope: NatsEnvelope) -> Rejection | None:
    """A marking that is missing or ambiguous could be anything, so it is excluded too."""
    classification, tenant, region = markings_of(envelope)
    for rule in rules:
        allowed = rule.allowed_classifications
        if allowed and not (classification and classification.casefold() in map(str.casefold, allowed)):
            return _excluded(rule, "classification", "allowed_classifications")
        if rule.allowed_tenants and tenant not in rule.allowed_tenants:
            return _excluded(rule, "metadata.tenant", "allowed_tenants")
        if rule.allowed_regions and region not in rule.allowed_regions:
            return _excluded(rule, "metadata.region", "allowed_regions")
    return None


def _excluded(rule: PolicyRule, field: str, setting: str) -> Rejection:
    return Rejection(EXCLUDED, f"{field} is missing, ambiguous or not in {setting} of the rule for {rule.subject}")


def check_requirements(
    rules: Sequence[PolicyRule], envelope: NatsEnvelope, profile_of: Callable[[dict[str, Any]], Profile | None]
) -> None:
    for rule in rules:
        if broken := _broken_setting(rule, envelope, profile_of):
            envelope.reject("policy_violation", f"the message breaks {broken} of the rule for {rule.subject}")


def _broken_setting(
    rule: PolicyRule, envelope: NatsEnvelope, profile_of: Callable[[dict[str, Any]], Profile | None]
) -> str | None:
    if rule.require_priority and not envelope.priority:
        return "require_priority"
    if rule.require_classification and not envelope.classification:
        return "require_classification"
    if rule.require_mission_metadata and not envelope.mission_metadata:
        return "require_mission_metadata"
    if not all(label.strip() in envelope.labels for label in rule.required_labels if label.strip()):
        return "required_labels"
    if rule.max_payload_bytes is not None and len(envelope.delivery.body) > rule.max_payload_bytes:
        return "max_payload_bytes"
    if rule.require_profiles:
        # An unknown version would skip validation just as no profile would.
        profile = profile_of(envelope.mission_metadata or {})
        if profile is None or not (rule.require_profiles is True or profile.declared.name in rule.require_profiles):
            return "require_profiles"
    return None
