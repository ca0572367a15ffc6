"""Dispatch and combine back ends, behind the protocol in `protocol`."""
