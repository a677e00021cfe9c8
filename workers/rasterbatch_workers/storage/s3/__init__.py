"""S3 and the stores that speak its protocol, addressed and signed by botocore."""
