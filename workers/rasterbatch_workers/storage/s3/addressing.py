"""Asking botocore where the requests for a bucket go. Nothing here sends a request.

botocore is imported inside the functions, so that a job that never uses S3 does not wait for it.
"""

import functools
from typing import Any, NamedTuple

from rasterbatch_workers.core.errors import InputError

_SAMPLE_KEY = "key"


class Address(NamedTuple):
    """The fields of `S3Access` that botocore's endpoint rules decide."""

    endpoint: str
    virtual_hosting: bool
    region: str


class _NotSent(Exception):
    """Ends a call of botocore's client once the request has been addressed."""

    def __init__(self, url: str, properties: dict[str, Any]) -> None:
        super().__init__()
        self.url, self.properties = url, properties


def new_session(
    *, profile: str | None = None, session_vars: dict[str, tuple[Any, ...]] | None = None
) -> Any:
    """Return an aiobotocore session that shares botocore's service models with the others."""
    from aiobotocore.session import AioSession

    session = AioSession(session_vars=session_vars, profile=profile)
    session.register_component("data_loader", _model_loader())
    return session


@functools.cache
def _model_loader() -> Any:
    # Loading the models of S3 takes most of the time that building a client takes.
    from botocore.loaders import create_loader

    return create_loader()


async def resolve(session: Any, bucket: str, region: str, endpoint_url: str | None) -> Address:
    """Return the address at which a client of `session` would read the objects of `bucket`."""
    if bucket.startswith("arn:"):
        raise InputError(
            f"{bucket} is an ARN, which GDAL cannot open; name an access point by its alias, "
            "as in s3://name-abc123-s3alias/key"
        )
    request = await _unsent_request(session, bucket, region, endpoint_url)
    [signing, *_] = request.properties.get("authSchemes") or [{}]
    if signing.get("signingName", "s3") not in ("s3", "s3express"):
        raise InputError(f"{bucket} belongs to {signing['signingName']}, which is not supported")
    bucket_url = request.url.removesuffix(f"/{_SAMPLE_KEY}")
    in_path = bucket_url.endswith(f"/{bucket}")
    return Address(
        endpoint=bucket_url.removesuffix(f"/{bucket}")
        if in_path
        else bucket_url.replace(f"://{bucket}.", "://", 1),
        virtual_hosting=not in_path,
        region=signing.get("signingRegion", region),
    )


async def _unsent_request(
    session: Any, bucket: str, region: str, endpoint_url: str | None
) -> _NotSent:
    """Let a client prepare a request, since only a client applies all of the user's settings."""
    from aiobotocore.config import AioConfig
    from botocore import UNSIGNED

    def stop(params: dict[str, Any], context: dict[str, Any], **_: object) -> None:
        raise _NotSent(params["url"], context.get("endpoint_properties", {}))

    async with session.create_client(
        "s3",
        region_name=region,
        endpoint_url=endpoint_url and endpoint_url.rstrip("/"),
        config=AioConfig(signature_version=UNSIGNED),
        verify=False,  # This client opens no connection, so it need not load any certificates.
    ) as client:
        client.meta.events.register("before-call.s3", stop)
        try:
            await client.head_object(Bucket=bucket, Key=_SAMPLE_KEY)
        except _NotSent as request:
            return request
    raise AssertionError("unreachable")
