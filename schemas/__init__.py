"""What users may rely on: finding codes, table layouts, the policy file and the manifest."""
