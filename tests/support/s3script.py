"""What a test tells the scripted server to do, and what the server reports back."""

import random
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

KINDS = ("list", "head", "get", "put", "delete")

ERROR_ACTIONS = {
    "slowdown": (503, "SlowDown"),
    "400": (400, "InvalidRequest"),
    "429": (429, "TooManyRequests"),
    "500": (500, "InternalError"),
    "denied": (403, "AccessDenied"),
    "missing": (404, "NoSuchKey"),
    "archived": (403, "InvalidObjectState"),
    "expired": (400, "ExpiredToken"),
}
ACTIONS = (*ERROR_ACTIONS, "reset", "cut", "stall", "stall_body", "broken_xml", "overwrite")


@dataclass(frozen=True, slots=True, kw_only=True)
class Request:
    """One request as the server saw it."""

    kind: str
    key: str
    """For a listing, its prefix."""
    range: tuple[int, int] | None
    """Half-open and as asked for, so it may reach past the end of the object."""
    status: int = 0
    """0 if no answer has been sent."""
    bytes_sent: int = 0
    by_gdal: bool
    time: float
    """Of arrival, by `time.time()`."""
    path: str = field(repr=False)
    """As it was sent, percent-encoded."""
    headers: dict[str, str] = field(repr=False)
    query: dict[str, str] = field(repr=False)


@dataclass(frozen=True, slots=True, kw_only=True)
class Settings:
    """How a bucket behaves when no fault applies."""

    latency_s: float = 0.0
    page_size: int = 1000
    rate_per_prefix: float | dict[str, float] | None = None
    """Requests a second for each first path component, or for just the given prefixes."""
    region: str | None = None
    """If set, requests that are signed for another region, or sent to its host, are refused."""
    wrong_region_code: str = "AuthorizationHeaderMalformed"
    """How they are refused; the others are PermanentRedirect, and, as in a region that accounts
    opt in to, IllegalLocationConstraintException."""
    requester_pays: bool = False
    public: bool = True
    access_keys: list[str] | None = None
    """The accepted key ids; None accepts all."""
    secret_key: str | None = None
    """If set, signatures are checked against it."""
    expired_keys: list[str] | None = None
    can_list: bool = True
    """If false, S3 also hides whether a key exists, so missing keys are denied."""
    denial_message: str | None = None
    """The Message of the `denied` fault."""
    server: str = "AmazonS3"
    """The Server header of a listing."""
    ends_listings_early: bool = False
    """As MinIO does: a page that starts inside `a/` is used up by the keys in `a-b/`."""
    needs_signed_content_type: bool = False
    """As some releases of Ceph do: refuse a Content-Type that is not signed."""
    needs_unquoted_etags: bool = False
    """As DigitalOcean Spaces does: on a PUT, an If-Match in quotes matches nothing."""
    object_lock: bool = False
    """Refuse a PUT without a checksum."""
    encryption: str | None = None
    """Deny a PUT unless its x-amz-server-side-encryption header has this value."""


@dataclass(slots=True, kw_only=True)
class Fault:
    """A rule that picks requests to go wrong; `Bucket.fault` describes the fields."""

    actions: list[str]
    key: str
    kind: str | None
    times: int | None
    skip: int
    by_gdal: bool | None
    min_offset: int | None
    share: float | None
    seed: int
    data: bytes | None
    _random: random.Random = field(init=False)

    def __post_init__(self) -> None:
        if not self.actions or set(self.actions) - set(ACTIONS):
            raise ValueError(f"actions must be among {ACTIONS}, not {self.actions}")
        if self.kind not in (*KINDS, None):
            raise ValueError(f"kind must be None or among {KINDS}, not {self.kind!r}")
        if "overwrite" in self.actions and self.data is None:
            raise ValueError("an overwrite needs data")
        self._random = random.Random(self.seed)

    def draw(self, request: Request) -> str | None:
        """Return the action to take on `request`, if any, and count it."""
        if self.times == 0 or not self._matches(request):
            return None
        if self.skip:
            self.skip -= 1
            return None
        if self.share is not None and self._random.random() >= self.share:
            return None
        if self.times is not None:
            self.times -= 1
        return self._random.choice(self.actions)

    def _matches(self, request: Request) -> bool:
        offset = request.range[0] if request.range else 0
        return (
            self.kind in (None, request.kind)
            and self.by_gdal in (None, request.by_gdal)
            and offset >= (self.min_offset or 0)
            # A key with brackets in it does not match itself as a pattern.
            and (request.key == self.key or fnmatchcase(request.key, self.key))
        )
