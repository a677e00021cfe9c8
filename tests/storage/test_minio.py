"""Against a real S3 server, which checks every signature."""

import io
import uuid

import botocore.session
import pyarrow.parquet as pq
import pytest

import rasterbatch
from tests.end_to_end.test_requests import ODD_KEYS
from tests.support.rasters import TILED, geotiff, large, noise


@pytest.fixture
def s3(minio, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", minio.endpoint)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", minio.access_key)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", minio.secret_key)
    client = botocore.session.Session().create_client("s3", region_name="us-east-1")
    yield client
    client.close()


@pytest.fixture
def name(s3):
    s3.create_bucket(Bucket=(name := f"b{uuid.uuid4().hex}"))
    return name


@pytest.mark.parametrize("reader", ["auto", "gdal"])
def test_both_clients_sign_odd_keys_and_resume_on_the_same_store(s3, name, reader):
    expected = {}
    for number, key in enumerate(ODD_KEYS * 2):
        pixels, key = (large if number < len(ODD_KEYS) else noise)(number), f"in put/{number}/{key}"
        s3.put_object(Bucket=name, Key=key, Body=geotiff(pixels, **TILED))
        expected[f"s3://{name}/{key}"] = pixels.mean()
    job = {"source": f"s3://{name}/in put", "out": f"s3://{name}/out +é", "reader": reader}

    first, second = rasterbatch.run(**job), rasterbatch.run(**job)

    [part] = s3.list_objects_v2(Bucket=name, Prefix="out +é/results/")["Contents"]
    table = pq.read_table(io.BytesIO(s3.get_object(Bucket=name, Key=part["Key"])["Body"].read()))
    assert {row["uri"]: row["mean"] for row in table.to_pylist()} == pytest.approx(expected)
    assert (first["retries"], first["objects"]["stale"], second["objects"]["skipped"]) == (0, 0, 16)


@pytest.mark.parametrize("reader", ["auto", "gdal"])
def test_a_wrong_secret_is_named_and_not_repeated(s3, name, tmp_path, monkeypatch, reader):
    s3.put_object(Bucket=name, Key="a.tif", Body=geotiff(noise()))
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong-secret")

    with pytest.raises(rasterbatch.RunFailed, match="SignatureDoesNotMatch") as failure:
        rasterbatch.run(manifest=[f"s3://{name}/a.tif"], out=tmp_path, reader=reader)

    assert "wrong-secret" not in str(failure.value.record)
