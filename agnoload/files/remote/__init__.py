"""Files in buckets and on web servers.

`url` names them and `clients` makes the requests. `hints` fetches exact ranges into memory ahead
of their reads, and `copies` keeps large blocks on the local disk.
"""
