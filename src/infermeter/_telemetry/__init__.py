"""What servers and GPUs say about themselves, for two jobs: `under_load` and `production`.

Both turn the engines' names into ours through `catalogue`, and take their figures from `readings`.
"""
