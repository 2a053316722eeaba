"""The disk tier's files. Each rank has a directory, with one block file and one index file for each layer group."""
