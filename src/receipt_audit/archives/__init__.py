"""Archives as people keep them: find them, open them, and cut them into records."""
