import pytest

from rasterbatch_workers.storage.backend import Entry, Page
from rasterbatch_workers.storage.s3.pages import parse_page

XML = """<?xml version="1.0" encoding="UTF-8"?>
<ListBucketResult xmlns="http://s3.amazonaws.com/doc/2006-03-01/">
  <Prefix>a</Prefix><KeyCount>3</KeyCount><IsTruncated>true</IsTruncated>
  <NextContinuationToken>x&amp;y</NextContinuationToken>
  <Contents><Size>1</Size><Key>a+%2B&amp;lt;&#xe9;</Key><ETag>&#34;e&quot;</ETag></Contents>
  <CommonPrefixes><Prefix>a+/</Prefix></CommonPrefixes>
  <Contents><Key>ab</Key><ETag/><Size>2</Size><LastModified>t</LastModified></Contents>
</ListBucketResult>
"""


@pytest.mark.parametrize("prefix", ["", "s3:"])
def test_a_page_is_read_whatever_its_order_gaps_and_namespace(prefix):
    xml = XML.replace("<", f"<{prefix}").replace(f"<{prefix}/", f"</{prefix}")
    xml = xml.replace("xmlns=", "xmlns:s3=" if prefix else "xmlns=")

    assert parse_page(xml.replace(f"<{prefix}?", "<?").encode(), "b/") == Page(
        [Entry("b/a+%2B&lt;é", 1, "e", None), Entry("b/ab", 2, None, "t")], ["b/a+/"], "x&y"
    )


def test_keys_are_decoded_only_where_the_store_says_it_encoded_them():
    xml = XML.replace("<KeyCount>", "<EncodingType>url</EncodingType><KeyCount>")
    page = parse_page(xml.encode(), "")
    assert (page.entries[0].uri, page.folders) == ("a +&lt;é", ["a /"])


@pytest.mark.parametrize("xml", ["", XML[:-20], "<Error></Error>", XML.replace("x&amp;y", "")])
def test_a_broken_page_is_never_taken_for_a_short_one(xml):
    with pytest.raises(ValueError, match=r"the (answer|page)"):
        parse_page(xml.encode(), "")
