"""XML documents as trees of elements."""

from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from rasterbatch_workers.errors import InputError


def parse_xml(data: bytes) -> Element:
    """Return the root element, with the namespaces taken off all tags. Nothing is fetched."""
    try:
        root = ElementTree.fromstring(data.lstrip())
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise InputError(f"its XML is damaged ({error}); export it again as UTF-8") from error
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2]
    return root


def text_of(element: Element | None) -> str | None:
    """Return an element's text without the space around it; None where there is no text."""
    return None if element is None else (element.text or "").strip() or None
