"""Every top-level prefix in a feed's artifact store. Retention and erasure must cover each of them."""

# snapshots/<day>/<snapshot id>.json: the manifest of a snapshot
SNAPSHOTS_PREFIX = "snapshots"
# data/<table>/…/<content hash>.parquet: table files, shared between snapshots
DATA_PREFIX = "data"
# exports/<feed>.json: the state of the source at the latest export
EXPORTS_PREFIX = "exports"
# work/<day>/<snapshot id>/…: caches, which may hold per-user data and can be recomputed from the snapshot
WORK_PREFIX = "work"
# segments/<last day>/<hash>.npz: encoded days, which hold user ids and are shared between snapshots
SEGMENTS_PREFIX = "segments"
# models/<model key>/…: trained models, which hold no per-user data
MODELS_PREFIX = "models"
# results/holdout/<snapshot id>/<model key>.parquet: a model's NDCG@20 per user
# results/lists/<day>.parquet: a sample of the day's published lists
# results/incumbent/<day>….parquet: copies of source.incumbent
RESULTS_PREFIX = "results"
HOLDOUT_RESULTS_PREFIX = f"{RESULTS_PREFIX}/holdout"
LIST_SAMPLES_PREFIX = f"{RESULTS_PREFIX}/lists"
INCUMBENT_PREFIX = f"{RESULTS_PREFIX}/incumbent"
# text/<model digest>.parquet: the embedding of each text in the latest `videos` table; each export prunes it
TEXT_EMBEDDINGS_PREFIX = "text"
# tuning/<study>/…: trial results
TUNING_PREFIX = "tuning"
