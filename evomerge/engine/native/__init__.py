"""The native backend: transformers' own layers, run one at a time over prefix trees."""
