"""Tests of fields, windows and the table reader."""
