"""The distance term: feature codes, sparse whitening and 8-bit prototypes."""
