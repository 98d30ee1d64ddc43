"""The model behind `recs incremental`: what an impression of an item causes.

`towers.py` defines it, `likelihood.py` has its loss, and `task.py` trains it on prepared shards.
"""
