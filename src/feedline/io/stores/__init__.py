"""Listing and reading files on disks, in buckets, on web servers and on the Hub."""
