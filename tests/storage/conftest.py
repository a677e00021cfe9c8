from tests.support.fixtures import short_waits

__all__ = ["short_waits"]
