//! Hashes several independent streams at once, each in one *lane*.
//!
//! Which method is fastest depends on the processor's design, and not only on its features. So each
//! available method is timed once, which takes less than a millisecond.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(target_arch = "x86_64")]
mod rounds;
#[cfg(target_arch = "x86_64")]
mod sha_ni;

use std::{
    sync::LazyLock,
    time::{Duration, Instant},
};

/// A state, and the blocks that are still to be added to it.
#[derive(Clone, Copy)]
pub struct Stream<'a> {
    pub state: [u32; 8],
    pub blocks: &'a [[u8; 64]],
}

/// A way to hash up to `lanes` streams that have equally many blocks.
#[derive(Clone, Copy)]
struct Method {
    lanes: usize,
    run: fn(&mut [Stream]),
}

const ONE_LANE: Method = Method {
    lanes: 1,
    run: |streams| crate::compress(&mut streams[0].state, streams[0].blocks),
};

/// Each available method, with its time for a fixed number of blocks in every lane.
static TIMED_METHODS: LazyLock<Vec<(Method, Duration)>> = LazyLock::new(|| {
    let methods = available_methods().into_iter();
    methods.map(|method| (method, time(method))).collect()
});

/// How many streams [`compress_many`] needs to reach its best speed on this processor.
pub fn best_lane_count() -> usize {
    fastest_for(usize::MAX, &TIMED_METHODS).lanes
}

/// Adds each stream's blocks to its state. Streams of equal length should be next to each other.
pub fn compress_many(streams: &mut [Stream]) {
    for mut rest in streams.chunk_by_mut(|one, next| one.blocks.len() == next.blocks.len()) {
        while !rest.is_empty() {
            let method = match rest.len() {
                1 => ONE_LANE,
                count => fastest_for(count, &TIMED_METHODS),
            };
            let group;
            (group, rest) = rest.split_at_mut(method.lanes.min(rest.len()));
            (method.run)(group);
        }
    }
}

/// The method with the least time for each stream. A lane takes its time even if it is empty.
fn fastest_for(streams: usize, methods: &[(Method, Duration)]) -> Method {
    let time_per_stream =
        |(method, time): &&(Method, Duration)| *time / method.lanes.min(streams) as u32;
    let fastest = methods.iter().min_by_key(time_per_stream);
    fastest.map_or(ONE_LANE, |(method, _)| *method)
}

/// The shortest of a few runs counts, since wide registers are slow for a moment after a pause.
fn time(method: Method) -> Duration {
    let stream = Stream {
        state: [0; 8],
        blocks: &[[0; 64]; 32],
    };
    let mut streams = vec![stream; method.lanes];
    let mut shortest = Duration::MAX;
    for _ in 0..8 {
        let started = Instant::now();
        (method.run)(std::hint::black_box(&mut streams));
        shortest = shortest.min(started.elapsed());
    }
    shortest
}

#[cfg(not(target_arch = "x86_64"))]
fn available_methods() -> Vec<Method> {
    vec![ONE_LANE]
}

#[cfg(target_arch = "x86_64")]
#[allow(
    unsafe_code,
    reason = "only a check at run time can show that the processor has a feature"
)]
fn available_methods() -> Vec<Method> {
    let mut methods = vec![ONE_LANE];
    if is_x86_feature_detected!("sha") && is_x86_feature_detected!("sse4.1") {
        methods.push(Method {
            lanes: sha_ni::LANES,
            // SAFETY: the function needs only the features that were just checked.
            run: |streams| unsafe { sha_ni::compress(streams) },
        });
    }
    if is_x86_feature_detected!("avx2") {
        methods.push(Method {
            lanes: avx2::LANES,
            // SAFETY: as above.
            run: |streams| unsafe { avx2::compress(streams) },
        });
    }
    if is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("avx512bw") {
        methods.push(Method {
            lanes: avx512::LANES,
            // SAFETY: as above.
            run: |streams| unsafe { avx512::compress(streams) },
        });
    }
    methods
}

/// Gives each lane a stream. Lanes beyond the last stream repeat it.
#[cfg(target_arch = "x86_64")]
fn fill_lanes<'a, const LANES: usize>(streams: &[Stream<'a>]) -> [Stream<'a>; LANES] {
    std::array::from_fn(|lane| streams[lane.min(streams.len() - 1)])
}

#[cfg(test)]
mod tests {
    use sha2::block_api::compress256;

    use super::*;

    /// Hashes random streams of these lengths from random states, and compares with sha2.
    fn assert_agrees_with_sha2(run: fn(&mut [Stream]), lengths: &[usize]) {
        let mut random = fastrand::Rng::with_seed(lengths.iter().sum::<usize>() as u64);
        let mut contents = Vec::new();
        for length in lengths {
            let mut blocks = vec![[0; 64]; *length];
            random.fill(blocks.as_flattened_mut());
            contents.push(blocks);
        }
        let mut streams = Vec::new();
        for blocks in &contents {
            let state = std::array::from_fn(|_| random.u32(..));
            streams.push(Stream { state, blocks });
        }

        let before = streams.clone();
        run(&mut streams);
        for (mut expected, ours) in before.into_iter().zip(streams) {
            compress256(&mut expected.state, expected.blocks);
            assert_eq!(ours.state, expected.state, "lengths {lengths:?}");
        }
    }

    #[test]
    fn every_method_gives_what_sha2_gives_however_many_lanes_are_used() {
        for method in available_methods() {
            println!("testing the method with {} lanes", method.lanes);
            for streams in 1..=method.lanes {
                for blocks in [0, 1, 2, 7, 100] {
                    assert_agrees_with_sha2(method.run, &vec![blocks; streams]);
                }
            }
        }
    }

    #[test]
    fn any_number_of_streams_of_mixed_lengths_gives_what_sha2_gives() {
        for count in 0..40 {
            let lengths = [vec![9; count], vec![3, 0, 0], vec![4; count / 2]].concat();
            assert_agrees_with_sha2(compress_many, &lengths);
        }
    }

    #[test]
    fn a_wide_method_is_chosen_only_when_enough_of_its_lanes_are_used() {
        let timed = |lanes, micros| (Method { lanes, ..ONE_LANE }, Duration::from_micros(micros));
        let methods = [timed(1, 10), timed(2, 16), timed(16, 70)];
        let lanes = [1, 2, 8, 9, 100].map(|streams| fastest_for(streams, &methods).lanes);
        assert_eq!(lanes, [1, 2, 2, 16, 16]);
    }
}
