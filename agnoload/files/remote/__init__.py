"""Files in cloud storage and on web servers.

`url` names them. `clients` makes and retries the requests, with `credentials`, and `errors` says
what a failure means. `hints` fetches exact ranges into memory ahead of their reads, and `copies`
keeps large blocks on the local disk.
"""
