"""What the clouds charge for reads, and how many they allow."""

# The list price of reads from Standard storage, on both Google Cloud Storage and S3.
DOLLARS_PER_MILLION_REQUESTS = 0.40
# A new Google bucket serves about this many reads a second, and an S3 prefix 5,500.
BUCKET_REQUESTS_PER_SECOND = 5000
