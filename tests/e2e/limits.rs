//! How many connections a download opens, how long its ranges are, and when it asks twice.

use std::time::Duration;

use crate::harness::*;

const WEIGHTS: &str = "model.safetensors";

/// The first and the last byte of each request for the weights.
fn requested_ranges(sandbox: &Sandbox) -> Vec<(usize, usize)> {
    let requests = sandbox.origin.requests().into_iter();
    requests
        .filter(|request| request.on_cdn && request.path.contains(WEIGHTS))
        .filter_map(|request| {
            let (first, last) = request.range.as_ref()?[6..].split_once('-')?;
            Some((first.parse().ok()?, last.parse().ok()?))
        })
        .collect()
}

#[test]
fn a_late_or_slow_request_is_made_again_long_before_it_times_out() {
    let faults = [
        Fault::Silence,
        Fault::StallAfter(1000),
        Fault::Trickle(5000),
    ];
    at_once(faults, |fault| {
        let sandbox = Sandbox::new();
        let model = sandbox.model("o/m", 40 * MIB);
        sandbox.origin.inject(fault.on(WEIGHTS).after(3).times(1));
        let pull = sandbox.run(&["pull", "o/m", "--stall-timeout", "1h"]);
        model.assert_in(pull.folder());
    });
}

#[test]
fn a_hedge_that_is_late_too_is_made_again_long_before_it_times_out() {
    let sandbox = Sandbox::new();
    let model = sandbox.model("o/m", 40 * MIB);
    // With one connection, the request that follows a silent one is its hedge.
    let two_in_a_row = Fault::Silence.on(WEIGHTS).after(10).times(2);
    sandbox.origin.inject(two_in_a_row);
    let pull = sandbox.run(&[
        "pull",
        "o/m",
        "--stall-timeout=1h",
        "--origin-connections=1",
        "--range-size=2Mi",
    ]);
    model.assert_in(pull.folder());
}

#[test]
fn a_far_origin_gets_more_connections_than_a_download_starts_with() {
    let sandbox = Sandbox::new();
    let model = sandbox.model("o/m", 200 * MIB);
    sandbox
        .origin
        .behave(|it| it.delay = Duration::from_secs(1));
    let hold = sandbox.origin.hold(WEIGHTS, 4 * MIB as u64);
    let mut pull = sandbox.spawn(&[
        "pull",
        "o/m",
        "--stall-timeout",
        "1h",
        "--range-size",
        "2Mi",
    ]);
    eventually("it has 64 ranges in flight", || {
        let starts = requested_ranges(&sandbox).into_iter().map(|range| range.0);
        starts.collect::<std::collections::HashSet<_>>().len() >= 64
    });
    drop(hold);
    model.assert_in(pull.finish().folder());
}

#[test]
fn the_ranges_of_a_large_object_do_not_wait_for_the_first_ones_answer() {
    let sandbox = Sandbox::new();
    let weights = Content::zeros_on_disk(256, sandbox.path("zeros").as_ref());
    sandbox.origin.put(&format!("m/{WEIGHTS}"), &weights);
    sandbox.origin.inject(Fault::Silence.on(WEIGHTS));

    let endpoint = sandbox.origin.endpoint();
    let variables = [&MINIO_KEYS[..], &[("AWS_ENDPOINT_URL", &endpoint)]].concat();
    let args = ["pull", "s3://bucket/m", "--stall-timeout", "1h"];
    let _pull = sandbox.spawn_with(&variables, BINARY, &args);
    eventually("it has eight ranges in flight", || {
        let requests = sandbox.origin.requests().into_iter();
        requests.filter(|request| request.range.is_some()).count() >= 8
    });
}

#[test]
fn flags_limit_the_connections_the_ranges_and_the_read_ahead() {
    let pull_with = |flags: &[&str], furthest_mib: usize| {
        let sandbox = Sandbox::new();
        let model = sandbox.model("o/m", 60 * MIB);
        let hold = sandbox.origin.hold(WEIGHTS, 2 * MIB as u64);
        let args = [
            "pull",
            "o/m",
            "--stall-timeout",
            "1h",
            "--range-size",
            "2Mi",
        ];
        let mut pull = sandbox.spawn(&[&args, flags].concat());
        // A range is asked for a third time only after the download has stood still for a while.
        eventually("it stands still", || {
            let ranges = requested_ranges(&sandbox);
            ranges.iter().filter(|range| range.0 == 2 * MIB).count() >= 3
        });
        let furthest = requested_ranges(&sandbox).into_iter().map(|range| range.1);
        assert_eq!(furthest.max(), Some(furthest_mib * MIB - 1), "{flags:?}");

        drop(hold);
        model.assert_in(pull.finish().folder());
        let is_short = |(first, last): &(usize, usize)| last - first < 2 * MIB;
        assert!(requested_ranges(&sandbox).iter().all(is_short));
    };
    pull_with(&["--origin-connections", "3"], 8);
    pull_with(&["--read-ahead", "10Mi"], 12);
}

#[test]
fn a_limit_out_of_range_is_refused_with_the_range() {
    let sandbox = Sandbox::new();
    for (flag, value, remedy) in [
        ("--origin-connections", "0", "1..=1024"),
        ("--range-size", "1Mi", "from 2Mi to 1Ti"),
        ("--read-ahead", "50%", "from 2Mi to 1Ti"),
        ("--transfer-memory", "1024", "from 32Mi to 1Ti"),
    ] {
        let ran = sandbox.run(&["pull", "o/m", flag, value]);
        ran.fails(2, &[flag, remedy]);
    }
}
