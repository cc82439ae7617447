"""Acta signed receipts, in the dialects of ScopeBlind's gateway and SDKs, and of Asqav."""

from receipt_audit.core.format import Format
from receipt_audit.formats.acta import disclosure, links, receipt
from receipt_audit.formats.acta.codes import NAME, ActaCode
from receipt_audit.formats.acta.keys import KEY_FILES

FORMAT = Format(
    NAME,
    facts_version=2,
    profiles=(receipt.RECEIPT, receipt.COMMITMENT, links.SIGNING_FAILURE, disclosure.DISCLOSURE),
    key_documents=KEY_FILES,
    general_keys=True,
    codes=ActaCode,
    joins=(disclosure.DISCLOSED,),
    chains=(links.RECEIPT_CHAIN,),
)
