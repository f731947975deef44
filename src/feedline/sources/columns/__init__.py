"""Columns: one field of all samples, for each way in which it can lie in memory or in files."""
