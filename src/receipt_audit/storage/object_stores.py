"""Clients for S3 and Google Cloud Storage, set up from their usual environment variables."""

import os
from datetime import timedelta
from functools import cache

from pyarrow import fs

_ATTEMPTS = 4


@cache
def file_system(scheme: str) -> fs.FileSystem:
    return _s3() if scheme == "s3" else _gcs()


def _setting(*names: str) -> str | None:
    return next(filter(None, map(os.environ.get, names)), None)


def _s3() -> fs.FileSystem:
    return fs.S3FileSystem(
        region=_setting("AWS_REGION", "AWS_DEFAULT_REGION"),
        endpoint_override=_setting("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"),
        retry_strategy=fs.AwsStandardS3RetryStrategy(max_attempts=_ATTEMPTS),
        connect_timeout=10,
        request_timeout=60,
    )


def _gcs() -> fs.FileSystem:
    # Without a limit, the client retries an unreachable service for 15 minutes.
    limit = timedelta(seconds=30)
    if (emulator := _setting("STORAGE_EMULATOR_HOST")) is None:
        return fs.GcsFileSystem(retry_time_limit=limit)
    scheme, _, host = emulator.rpartition("://")
    return fs.GcsFileSystem(
        anonymous=True, scheme=scheme or "http", endpoint_override=host, retry_time_limit=limit
    )
