"""PEAC's signed interaction records, with their carriers and bundles."""

from receipt_audit.core.format import Format
from receipt_audit.formats.peac import evidence, joins, record
from receipt_audit.formats.peac.codes import RECORD, PeacCode
from receipt_audit.formats.peac.issuer_file import ISSUER_FILE
from receipt_audit.trust.hosts import HostedIssuer

FORMAT = Format(
    RECORD,
    facts_version=2,
    profiles=(*record.PROFILES, *evidence.PROFILES),
    key_documents=ISSUER_FILE,
    general_keys=True,
    settings=HostedIssuer,
    codes=PeacCode,
    joins=joins.JOINS,
)
