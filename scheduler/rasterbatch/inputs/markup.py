"""XML documents as trees of elements."""

from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from rasterbatch_workers.core.errors import InputError


def parse_xml(data: bytes) -> Element:
    """Return the root element, with tags as they are written, such as `gx:Track`.

    Nothing that the document refers to is fetched.
    """
    # ElementTree's own parser refuses a prefix that is not declared, which many exports have.
    builder, parser = TreeBuilder(), expat.ParserCreate()
    parser.StartElementHandler = builder.start
    parser.EndElementHandler = builder.end
    parser.CharacterDataHandler = builder.data
    try:
        parser.Parse(data.lstrip(), True)
    except (expat.ExpatError, ValueError, LookupError) as error:
        raise InputError(f"its XML is damaged ({error}); export it again as UTF-8") from error
    return builder.close()


def text_of(element: Element | None) -> str | None:
    """Return an element's text without the space around it; None where there is no text."""
    return None if element is None else (element.text or "").strip() or None
