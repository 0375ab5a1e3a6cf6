"""The thresholds that choose how work is cut and placed, in one object.

Unless a comment says otherwise, no value here changes a result. Tests lower them with `Tuning.override`, so that a
small table takes the paths of a large one. An override holds in the calling process only, not on a cluster's workers.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any


@dataclass(slots=True)
class Tuning:
    """The thresholds. `tuning` is the only instance."""

    # Short jobs
    max_short_job_seconds: float = 0.25  # on one core; a longer job is worth the graphs of a cluster
    short_jobs_leave_cluster: bool = True  # tests turn this off, so that their small tables reach the workers

    # Passes and loops
    direct_calls: bool = True  # whether a pass over cached partitions may skip the scheduler
    direct_retry_seconds: float = 0.25  # after a direct pass has failed, passes are task graphs for this long
    census_seconds: float = 1.0  # how often a loop looks for workers that have joined or left
    min_blocks_per_core: int = 2  # a loop asks an adaptive cluster for no more cores than leave each this many
    max_inline_bytes: int = 2**16  # a larger argument of a pass is sent to each worker once, not with each task
    seconds_per_task: float = 0.5  # a loop that runs inside tasks returns to the driver this often
    max_steps_per_task: int = 10_000
    max_solver_task_bytes: int = 2**25  # a solver over one partition of at most this size runs in one task
    max_replayed_bytes: int = 2**28  # of a solver's checkpointed passes; a resumed fit computes later ones again
    first_restart_steps: int = 64  # a loop that chains its tasks starts anew after this many steps, then twice as many
    min_restart_steps: int = 16
    max_restart_steps: int = 256
    max_chained_tasks: int = 4096
    batch_tasks_per_core: int = 4  # independent tasks between two chances to write a checkpoint

    # Shards
    max_driver_shard_bytes: int = 2**25  # a single shard up to this size may stay in the driver, which needs no graph
    max_shard_rows: int = 2**30
    movable_shard_rows: int = 2**21  # the most that the engine chooses, since whole shards move to new workers
    shard_memory_share: float = 0.25  # of a worker's memory, for one shard
    spilled_shard_memory_share: float = 0.04  # the same, if the shards do not all fit in memory

    # Clusters, shuffles and spilling
    spill_file_bytes: int = 2**30  # of one sparse file, which many spilled values share
    min_free_disk_bytes: int = 2**30  # blocks that can be computed again leave this much of the local disk
    max_shuffle_fan_out: int = 32  # with more sources and targets than this, a shuffle takes several stages
    cluster_check_seconds: float = 2.0  # how often a waiting driver asks whether any worker can make progress
    max_remembered_stages: int = 2000  # finished stages that the scheduler keeps for the dashboard
    graphs_per_history_trim: int = 500  # how often it is made to forget the older ones

    # Progress
    relay_seconds: float = 0.25  # a task sends its progress to the driver at most this often
    post_seconds: float = 0.5  # between two reports to the dashboard; a quicker call from Python is not listed there

    # Reading and profiling tables
    max_block_rows: int = 65_536  # this one changes the last bits of floating-point models
    long_profile_rows: int = 2**21  # the vocabularies of a longer table are merged two at a time
    min_profile_task_cells: int = 2**17  # rows × columns that are worth a task of their own in a profile
    max_ranks: int = 2**16  # distinct values kept of a column that floats would merge; this changes tree models
    storage_retry_seconds: tuple[float, ...] = (0.2, 0.6, 1.8)  # the pause before each further attempt
    max_storage_requests: int = 16  # to remote storage at the same time
    int96_sample_rows: int = 65_536  # these decide whether an INT96 column is read as nanoseconds
    max_skipped_bytes: int = 2**24  # decoding and dropping this many costs less than finding a row group's pages
    max_piece_bytes: int = 2**25  # of the rows that stream through a task at a time
    max_window_bytes: int = 2**28  # of the rows of a wide table that are decoded a group of columns at a time
    max_source_batch_bytes: int = 2**26  # of texts and lists, as far as the footers tell
    block_memory_share: float = 0.2  # of a worker's memory; a block whose texts and lists take more is refused
    min_decoded_bytes: int = 2**20  # a fit decodes less than this again in each pass, which costs less than caching
    max_quickly_decoded_bytes: int = 2**28  # and also more than this, if they are lightly compressed local numbers
    parquet_buffer_bytes: int = 2**18  # of each column, so that a huge row group is never read whole
    max_download_bytes: int = 2**26  # of all columns together, in one task's memory
    max_sent_csv_bytes: int = 2**26  # a smaller CSV table travels with the tasks, and needs no shared storage
    max_task_bytes: int = 2**26  # of the blocks that one task has in memory at once
    max_blocks_per_read: int = 64  # of a table, in one task

    # Joins and aggregates
    bucket_rows: int = 2**18  # of one bucket of keys, on average
    max_broadcast_bytes: int = 2**29  # a larger right table is shuffled, as is one too large for a worker
    history_segment_rows: int = 2**20  # a key's events are indexed so many at a time; it changes the last bits of sums

    # Sampling
    max_listed_strata: int = 10_000  # more strata are counted by a shuffle, which changes the rows that a seed picks
    max_listed_groups: int = 2**18  # more groups are pooled at random, which changes splits and resamples
    strata_bucket_rows: int = 2**18  # rows whose strata one block of that shuffle counts
    max_given_fold_rows: int = 10_000_000  # folds that are given as row positions are refused beyond this

    # Metrics and evaluation. The sizes of sorts set the order of sums, and so the last bits of a score.
    max_local_score_rows: int = 2**20  # one task ranks the scores of this many rows; more take a distributed sort
    score_range_rows: int = 2**18  # rows in a range of that sort
    max_curve_points: int = 2**20  # a lazy table's ROC or precision-recall curve is thinned to this
    max_local_rank_values: int = (
        2**22
    )  # rows × (1 + sort orders) that the bootstrap sorts in one task, at 48 bytes each
    rank_range_rows: int = 2**19  # rows in a range of the bootstrap's distributed sort
    max_rank_results: int = 2**21  # replicates × segments that one pass over those ranges returns
    max_always_sorted_scores: int = 2**15  # with more, an area's resamples may use binned scores, which moves intervals
    max_cached_fold_cells: int = 2**23  # up to this many, the folds share one copy of the table
    min_packed_job_columns: int = 128  # of floats, from which that copy is one matrix if the folds run on threads
    max_function_cells: int = 20_000_000  # the bootstrap of a Python function refuses a larger table

    # Trees
    max_small_level_seconds: float = 3e-4  # if a boosted level takes less, one kernel grows the whole tree
    min_thread_job_seconds: float = 1.5e-4  # a shorter job of a `ThreadTeam` is not worth waking a thread for
    tree_visits_per_task: float = 3e6  # rows × features tried, in a task of whole trees: about a tenth of a second
    max_auto_leaves: int = 1_000_000  # of a tree with min_samples_leaf="auto"; this changes forests
    trees_per_pass: int = 32  # of a spread forest; enough for counting to outweigh reading a spilled shard
    max_histogram_bytes: int = 2**26  # from one shard in one pass of a spread forest
    min_chunk_bytes: int = 2**22  # see `WorkerCapacity.chunk_bytes`
    chunk_memory_share: float = 0.035  # of a worker's memory, the least that its threads' chunks take together
    forest_shard_rows: int | None = None  # None derives this size and the next two from the workers' memory
    subtree_task_rows: int | None = None
    subtree_tasks_per_batch: int | None = None

    # Ensembles and groups of fits
    max_small_job_cells: int = 100_000  # rows times columns, up to which whole fits run inside tasks
    max_serial_loop_rows: int = 500_000  # up to which a loop of serial fits, such as boosted trees, runs inside tasks
    max_concurrent_jobs: int = 8  # fits that the driver runs at once
    job_rows_per_core: int = 2**17  # a fit is taken to keep a core busy for each so many rows
    job_memory_share: float = 0.5  # of a worker's memory, for all the fits that run at once
    job_tasks_per_core: int = 8  # many small fits are batched into about this many tasks
    scikit_learn_memory_share: float = 0.7  # of a worker's memory, for the rows of a scikit-learn member

    # Linear models and rankers
    sgd_task_cells: int = 2**19  # SGD on a table of at most this size runs inside tasks; it changes results
    min_solver_block_cells: int = 2**21  # a linear solver cuts a short table no finer; it changes the last bits
    kernel_cells_per_block: int = 2**24  # of a kernel SVM's features; it changes the last bits of results

    # Clustering, neighbours and recommenders
    max_index_cells: int = 2**23  # rows × columns of the training rows that a search for neighbours joins in one index
    max_kept_index_cells: int = 2**25  # of a model whose indexes are kept from one search to the next
    ratings_per_shard: int = 4_000_000
    max_driver_ratings: int = 2**20  # the driver sorts a table of this many rows into shards itself, with no shuffle
    max_collected_ratings: int = 2**23  # a model of more rows keeps them in parts; this changes the form of its file
    ratings_per_model_part: int = 2**22  # this too changes the form of the file, but no prediction
    max_gathered_ratings: int = 2**21  # of their neighbours, for one batch of users of a spread user-based model
    band_bytes_per_rating: int = 96  # a worker's memory for each rating in one band of a neighbourhood fit
    als_work_per_step: int = 2**33  # ratings × factors × passes for each core between checkpoints: about five seconds
    max_als_rounds_per_step: int = 50

    # Pipeline files and export
    survey_sample_rows: int = 20_000  # in which init and check look for ids and leaks; this can change their advice
    max_cells_without_cluster: int = 2**25  # `dmlx predict` on a larger table starts a local cluster
    max_seconds_without_cluster: float = 3.0  # on one core; `dmlx run` starts a local cluster for a longer run
    max_onnx_bytes: int = 2 * 10**9  # the limit of ONNX's file format

    @contextmanager
    def override(self, **changes: Any) -> Iterator[None]:
        """Replace some thresholds for the length of a ``with`` block, in every thread of this process."""
        previous = {name: getattr(self, name) for name in changes}
        try:
            self._assign(changes)
            yield
        finally:
            self._assign(previous)

    def _assign(self, values: dict[str, Any]) -> None:
        for name, value in values.items():
            setattr(self, name, value)


tuning = Tuning()
