from tests.support.fixtures import golden, invoke, store_record

__all__ = ["golden", "invoke", "store_record"]
