import time
from datetime import datetime
from urllib.parse import quote, urlencode

from botocore import auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import ReadOnlyCredentials
from hypothesis import given, settings
from hypothesis import strategies as st

from rasterbatch_workers.storage.access import Keys
from rasterbatch_workers.storage.signing import signed


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(
    origin=st.sampled_from(["https://b.s3.eu-west-1.amazonaws.com:443", "http://127.0.0.1:9000/b"]),
    key=st.text(),
    query=st.dictionaries(st.sampled_from(["prefix", "list-type", "start-after"]), st.text()),
    headers=st.sampled_from([{}, {"Range": "bytes=0-9", "If-Match": '"abc-2"'}]),
    data=st.none() | st.binary(),
    token=st.sampled_from([None, "session/token="]),
)
def test_signatures_equal_botocores(origin, key, query, headers, data, token):
    url = f"{origin}/{quote(key, safe='/~')}"
    url += f"?{urlencode(query, quote_via=quote)}" if query else ""

    ours = signed("PUT", url, headers, data, Keys("id", "secret", token), "eu-west-1")

    request = AWSRequest("PUT", url, headers, data)
    request.context["timestamp"] = ours["x-amz-date"]
    signer = auth.S3SigV4Auth(ReadOnlyCredentials("id", "secret", token), "s3", "eu-west-1")
    signer._modify_request_before_signing(request)
    text = signer.string_to_sign(request, signer.canonical_request(request))
    assert ours["authorization"].endswith(f"Signature={signer.signature(text, request)}")
    assert abs(datetime.fromisoformat(ours["x-amz-date"]).timestamp() - time.time()) < 60
