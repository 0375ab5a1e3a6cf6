from concurrent.futures import ThreadPoolExecutor

from threadpoolctl import threadpool_info

from dmlx.engine.process import single_threaded_blas


def blas_threads():
    return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


def test_threads_may_enter_and_leave_in_any_order():
    with single_threaded_blas():
        assert blas_threads() == {1}
    before = blas_threads()
    with ThreadPoolExecutor(1) as one, ThreadPoolExecutor(1) as other:
        for early, late in ((one, other), (other, one)):
            first, second = single_threaded_blas(), single_threaded_blas()
            early.submit(first.__enter__).result()
            late.submit(second.__enter__).result()
            early.submit(first.__exit__, None, None, None).result()
            assert late.submit(blas_threads).result() == {1}
            late.submit(second.__exit__, None, None, None).result()
            assert blas_threads() == before
