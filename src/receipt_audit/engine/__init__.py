"""The audit of a whole store, as stages of independent tasks over Arrow tables.

The engine moves facts about and calls `core` on them; it has no rule of its own but those of
`history`. It knows nothing of Beam, which only decides where each task runs.
"""
