"""Pack chosen receipts for an outside auditor, and verify such a package again."""
