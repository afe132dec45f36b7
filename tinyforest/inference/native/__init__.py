"""Native host scorers: one C kernel per split type, driven by tables built from an integer model."""
