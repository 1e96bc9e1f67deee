"""Files in buckets and on web servers.

`url` names them and `clients` makes the requests. `reading` fetches exact bytes into memory, or
reads from `copies`, which keeps large blocks on the local disk.
"""
