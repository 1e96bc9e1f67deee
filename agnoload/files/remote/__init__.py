"""Files in buckets and on web servers.

`url` names them and `clients` makes the requests. `reading` chooses between `ranges`, which fetches
exact bytes into memory, and `blocks`, which keeps large blocks on the local disk.
"""
