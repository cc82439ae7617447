"""Stratalize: settlement and completion receipts, attestations, synthesis proofs, and their evidence."""

from receipt_audit.core.format import Format
from receipt_audit.formats.stratalize import (
    attestation,
    evidence,
    joins,
    keys,
    proofs,
    receipts,
    settlement,
)
from receipt_audit.formats.stratalize.codes import StratalizeCode
from receipt_audit.formats.stratalize.settings import NAME, Settings, field_paths

FORMAT = Format(
    NAME,
    facts_version=2,
    profiles=(
        receipts.GSR,
        receipts.ACR,
        attestation.ATTESTATION,
        proofs.PROOF,
        *evidence.PROFILES,
    ),
    key_documents=keys.SIGNING_KEY_REPLY,
    settings=Settings,
    extraction=field_paths,
    codes=StratalizeCode,
    joins=(*joins.JOINS, *settlement.JOINS),
)
