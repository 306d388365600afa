"""A pool whose idle threads end."""

import random
import threading
import time

from feedline.runtime.pools import ThreadPool


def test_idle_threads_end_and_later_work_starts_new_ones():
    pool, together = ThreadPool(8, "idle", idle_seconds=0.05), threading.Barrier(8)

    def meet():
        together.wait(30)
        return threading.current_thread()

    for _ in range(2):
        threads = {future.result() for future in [pool.submit(meet) for _ in range(8)]}
        for thread in threads:
            thread.join(30)
        assert [thread.is_alive() for thread in threads] == [False] * 8
    pool.close()


def test_no_work_is_lost_when_it_comes_just_as_a_thread_would_end():
    pool, rng = ThreadPool(2, "idle", idle_seconds=0.0005), random.Random(0)
    for number in range(500):
        assert pool.submit(lambda number=number: number).result(30) == number
        time.sleep(rng.uniform(0, 0.001))
    pool.close()
