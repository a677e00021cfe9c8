"""Checking what plain GDAL would do in this environment, and measuring it on one raster."""

import asyncio
import json
import os
import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import TypedDict, cast

from rasterbatch.blocking import block_on
from rasterbatch.environment import findings, probe
from rasterbatch.environment.findings import Finding
from rasterbatch.environment.inspection import Structure, inspect
from rasterbatch.environment.settings import RECOMMENDED
from rasterbatch.options import Location
from rasterbatch_workers.core.aio import concurrently
from rasterbatch_workers.core.errors import BatchError, InputError
from rasterbatch_workers.core.meter import Meter
from rasterbatch_workers.core.redaction import redact
from rasterbatch_workers.core.uris import is_web, normalise, scheme
from rasterbatch_workers.gdal.settings import cloud_options, s3_options, vsi_path
from rasterbatch_workers.storage.clouds.blobs import as_azure_uri
from rasterbatch_workers.storage.s3.access import AccessResolver, S3Access, S3Options
from rasterbatch_workers.storage.store import Connections, Store

_PROBE_TIMEOUT_S = 120


class Diagnosis(TypedDict):
    """The result of `check_environment`."""

    ok: bool
    """Whether no finding is a problem."""
    opens_list: bool
    """Whether a plain open sends LIST requests."""
    versions: dict[str, str]
    gdal_options: dict[str, str]
    s3: dict[str, str]
    """The endpoint and region by botocore's rules, and the kind of credentials."""
    uri: str | None
    structure: Structure | None
    opens: dict[str, probe.Open]
    """One plain open under each set of settings: current, defaults and recommended."""
    findings: list[Finding]


def check_environment(uri: Location | None = None, *, s3: S3Options | None = None) -> Diagnosis:
    """Return what plain rasterio code would do here; the result holds no secret.

    The measured opens go to botocore's endpoint with botocore's credentials, wherever GDAL's own
    settings point.
    """
    return block_on(_check(None if uri is None else normalise(uri), s3 or S3Options()))


async def _check(uri: str | None, s3: S3Options) -> Diagnosis:
    found: list[Finding] = []
    structure, access, resolver = None, None, AccessResolver(s3)
    try:
        access = await resolver(None)
    except InputError as error:
        # For an S3 URI, opening it below reports the same error.
        if not (uri and uri.startswith("s3://")):
            found.append(findings.warning(str(error)))
    results: dict[str, probe.Answer] = {}
    if uri:
        try:
            structure, results = await _examine(uri, resolver)
        except BatchError as error:
            found.append(findings.problem(f"cannot open it: {error}"))
    current = results.get("current") or await _run_probe(os.environ, None, {})
    options, measured = current["options"], current["open"]
    # Only on S3 can a listing be told from other requests.
    counted = measured if measured and not measured["error"] and scheme(uri or "") == "s3" else None
    lists = counted["requests"]["list"] > 0 if counted else findings.would_list(options)
    found += [findings.of_listing(options)] if lists else []
    if measured and measured["error"]:
        found.append(findings.problem(f"a plain open fails: {measured['error']}"))
    route = access or await _route(s3)
    found += findings.of_endpoint(options, route) if route else ()
    found += findings.of_structure(structure) if structure else ()
    found += findings.of_options(options)
    return Diagnosis(
        ok=all(finding["level"] != "problem" for finding in found),
        opens_list=lists,
        versions=current["versions"],
        gdal_options={name: _redact_option(value) for name, value in options.items()},
        s3=_describe_access(route) if route else {},
        uri=uri and redact(uri),
        structure=structure,
        opens={name: answer["open"] for name, answer in results.items() if answer["open"]},
        findings=found,
    )


async def _route(s3: S3Options) -> S3Access | None:
    """Return where requests would go, which is worth knowing even without credentials."""
    try:
        return await AccessResolver(replace(s3, anonymous=True))(None)
    except InputError:
        return None


def _describe_access(access: S3Access) -> dict[str, str]:
    keys = access.keys
    credentials = "none" if keys is None else "temporary" if keys.token else "long-lived"
    return {
        "endpoint": redact(access.endpoint),
        "region": access.region,
        "credentials": credentials,
    }


def _redact_option(value: str) -> str:
    # GDAL's endpoint has no scheme, without which a password would not be recognised.
    return redact(f"https://{value}").removeprefix("https://")


async def _examine(uri: str, resolver: AccessResolver) -> tuple[Structure, dict[str, probe.Answer]]:
    routing: dict[str, str] = {}
    path = vsi_path(uri)
    async with Connections(resolver) as connections:
        structure = await inspect(Store(connections, Meter()), uri)
        if scheme(uri) == "s3":
            access = await connections.s3.access(uri)  # By now it knows the bucket's region.
            routing = dict(s3_options(access))
        elif authorizer := connections.authorizer(uri):
            routing = cloud_options(uri, authorizer.latest(uri))
            path = vsi_path(as_azure_uri(uri)) if is_web(uri) else path
    if not scheme(uri):
        return structure, {}
    defaults = {name: value for name, value in os.environ.items() if name not in findings.TUNING}
    environments = {
        "current": dict(os.environ),
        "defaults": defaults,
        "recommended": defaults | {setting["name"]: setting["value"] for setting in RECOMMENDED},
    }
    results = await concurrently(_run_probe(each, path, routing) for each in environments.values())
    return structure, dict(zip(environments, results, strict=True))


async def _run_probe(
    environment: Mapping[str, str], path: str | None, access: dict[str, str]
) -> probe.Answer:
    """Run the probe program in a fresh process with `environment`, and return its result."""
    question = probe.Question(names=list(findings.WATCHED), path=path, access=access)
    pipe = asyncio.subprocess.PIPE
    # Its standard error is dropped, because libcurl's trace of a request holds its signature.
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", probe.__name__),
        env=dict(environment),
        stdin=pipe,
        stdout=pipe,
        stderr=asyncio.subprocess.DEVNULL,
    )
    try:
        async with asyncio.timeout(_PROBE_TIMEOUT_S):
            output, _ = await process.communicate(json.dumps(question).encode())
    except TimeoutError as error:
        raise BatchError(f"plain rasterio did not finish in {_PROBE_TIMEOUT_S} s") from error
    finally:
        if process.returncode is None:
            process.kill()
            await process.wait()
    if process.returncode:
        raise BatchError(f"plain rasterio ended with exit code {process.returncode}")
    return cast("probe.Answer", json.loads(output))
