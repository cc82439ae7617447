"""Errors that end a command. A bad receipt is never one of them: it is a finding."""


class AuditError(Exception):
    """The work was not done. Trying again may help."""

    exit_code = 1


class UsageError(AuditError):
    """The arguments, the policy or a key file must be mended first. Nothing was written."""

    exit_code = 2


class StorageError(AuditError):
    """A file or object could not be read or written."""


class LedgerError(AuditError):
    """What earlier runs left in the output folder is not what their manifests say."""
