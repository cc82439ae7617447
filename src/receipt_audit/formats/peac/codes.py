"""The kinds of record, checks and finding codes that only PEAC has."""

from receipt_audit.schemas.codes import SCHEMA, WRONG_EVIDENCE, Check, Codes, Meaning

RECORD, POINTER, MANIFEST, SEAL = "peac", "peac-pointer", "peac-manifest", "peac-bundle-signature"
#: A policy that stands for all records with its digest, and a policy or content given for one record.
POLICY, PREIMAGE = "peac-policy", "peac-preimage"
#: Where a record states each digest, by the word that its evidence has for it.
COMMITMENTS = {"policy": "/policy/digest", "content": "/representation/content_hash"}

COMMITTED = Check("binding", "commitment", "PEAC policy and representation digests")
PARENTS = Check("store", "parents", "PEAC correlation extension", across_store=True)
BUNDLE = Check("store", "bundle", "PEAC bundle manifest", across_store=True)

_FIND = "Add its archive and its issuer's key. If it was never yours to hold, or went before the first run, waive this."


class PeacCode(Codes):
    # fmt: off
    CLAIMS_IRREGULAR = Meaning(SCHEMA, "pass", "Note: the record departs from PEAC in a way that its lenient verifiers accept.")
    PREIMAGE_MATCHES = Meaning(COMMITTED, "pass", "The supplied policy or content has the digest that the record signs.")
    PREIMAGE_MISMATCH = Meaning(COMMITTED, "fail", "The supplied policy or content does not have the digest that the record signs.", WRONG_EVIDENCE, mended_by="PREIMAGE_MATCHES")
    PARENT_NOT_FOUND = Meaning(PARENTS, "unknown", "The record names a parent or dependency that is no valid record of the store.", _FIND, absence=True)
    BUNDLE_INCOMPLETE = Meaning(BUNDLE, "fail", "A signed bundle lists records that are no valid records of the store.", "Get the bundle again from its sender, and check that the policy has each issuer's key.", lapses=True, absence=True)
    BUNDLE_UNCONFIRMED = Meaning(BUNDLE, "unknown", "A bundle that no trusted key signed lists records that are no valid records of the store.", _FIND, absence=True)
    # fmt: on
