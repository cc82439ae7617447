"""PTransforms for your own Beam pipelines, and the stages of ours.

trust = receipt_audit.load_trust("policy.toml")
reports = pipeline | beam.Create(["receipts.jsonl"]) | ReadRecords() | VerifyRecords(trust)
"""

from receipt_audit.transforms.records import ReadRecords, VerifyRecords

__all__ = ["ReadRecords", "VerifyRecords"]
