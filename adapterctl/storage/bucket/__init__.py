"""Buckets: S3 through botocore, and those of Google and Azure through obstore."""
