from tests.support.fixtures import no_boto3_sessions

__all__ = ["no_boto3_sessions"]
