"""Async batch work-list scheduler for rasters on object storage."""
