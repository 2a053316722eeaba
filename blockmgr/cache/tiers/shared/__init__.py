"""The shared store: immutable objects in a directory or in S3, which any number of replicas read and write."""
