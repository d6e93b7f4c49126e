// Shares loops among threads. The caller never waits for a helper that has not taken any work,
// so a helper may come late or not at all.
#pragma once
#include <immintrin.h>
#include <sched.h>
#include <x86intrin.h>

#include <atomic>

enum Phase { INPUTS, ATTENTION, QKV, OUT, UP, DOWN, HEAD, PHASES };

struct Team {
    int threads;
    std::atomic<int> is_in_pass;
    uint64_t ticks[PHASES];  // for a profile
    std::atomic<int> unclaimed, unfinished;
    int count;
    void (*call)(const void* body, int begin, int end, int thread);
    const void* body;

    // Calls body(begin, end, thread) on ranges that cover 0 to `items`.
    template <class Body>
    void share(int items, const Body& own) {
        if (items == 1 || threads == 1) return own(0, items, 0);
        count = items;
        body = &own;
        call = [](const void* body, int begin, int end, int thread) {
            (*static_cast<const Body*>(body))(begin, end, thread);
        };
        unfinished.store(items, std::memory_order_relaxed);
        unclaimed.store(items, std::memory_order_release);
        work(0);
        for (int spins = 0; unfinished.load(std::memory_order_acquire); spins++) wait(spins);
    }

    // Returns once there has been no pass for longer than choosing a token takes.
    void help(int thread) {
        constexpr uint64_t PATIENCE = 3'000'000;  // in ticks: about a millisecond
        uint64_t last = __rdtsc();
        for (int spins = 0; is_in_pass || __rdtsc() - last < PATIENCE; spins++) {
            if (work(thread)) {
                last = __rdtsc();
                spins = 0;
            }
            wait(spins);
        }
    }

   private:
    // Ranges shrink, so that the threads read long runs of memory and still end together.
    bool work(int thread) {
        bool has_worked = false;
        for (int left = unclaimed.load(std::memory_order_relaxed); left > 0;) {
            int taken = 1 + (left - 1) / (2 * threads);
            if (!unclaimed.compare_exchange_weak(left, left - taken)) continue;
            call(body, count - left, count - left + taken, thread);
            unfinished -= taken;
            has_worked = true;
            left = unclaimed.load(std::memory_order_relaxed);
        }
        return has_worked;
    }

    static void wait(int spins) {
        if (spins < 1000) _mm_pause();
        else sched_yield();  // the thread that it waits for may need this core
    }
};
