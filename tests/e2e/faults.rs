//! Whatever an origin does, a pull ends in the right bytes or a clear error.

use std::time::Duration;

use crate::harness::*;

const WEIGHTS: &str = "model.safetensors";

fn flipped(content: &Content, offset: usize) -> Content {
    let mut bytes = content.read(0, content.size() as usize);
    bytes[offset] ^= 1;
    Content::new(bytes)
}

#[test]
fn a_flipped_bit_is_fetched_again() {
    for (name, offset) in [(WEIGHTS, 5 * MIB as u64 + 1), ("config.json", 3)] {
        let sandbox = Sandbox::new();
        let model = sandbox.model("o/m", 9 * MIB);
        sandbox
            .origin
            .inject(Fault::FlipBit(offset).on(name).times(1));
        let ran = sandbox.try_pull("o/m");
        assert_says(&ran.stderr, &[&format!("reading {name} again")]);
        model.assert_in(ran.folder());
    }
}

#[test]
fn a_daemons_log_line_about_a_download_names_its_model_revision_and_file() {
    for format in ["json", "text"] {
        let mut sandbox = Sandbox::new();
        sandbox.set("MODELCACHE_LOG_FORMAT", format);
        sandbox.model("o/m", MIB);
        sandbox
            .origin
            .inject(Fault::FlipBit(3).on(WEIGHTS).times(1));
        let control_plane = sandbox.control_plane();
        let daemon = sandbox.daemon_with(&control_plane, "n", &[]);
        control_plane.cache("m", 1);

        let hit = daemon.lookup(json!({ "name": "m" }));
        let log = daemon.process.stderr();
        let line = log
            .lines()
            .find(|line| line.contains(&format!("reading {WEIGHTS} again")))
            .unwrap();
        for (field, value) in [
            ("model", "default/m"),
            ("revision", text(&hit["revision"])),
            ("file", WEIGHTS),
        ] {
            if format == "json" {
                assert_eq!(serde_json::from_str::<Value>(line).unwrap()[field], value);
            } else {
                assert_says(line, &[&format!("{field}={value}")]);
            }
        }
    }
}

#[test]
fn a_lasting_flip_is_never_published_and_the_error_has_both_digests() {
    let sandbox = Sandbox::new();
    let model = sandbox.model("o/m", 9 * MIB);
    let weights = flipped(&model.weights, 9 * MIB - 1);
    let config = flipped(&model.config, 3);
    for (name, offset, digests) in [
        (
            WEIGHTS,
            9 * MIB as u64 - 1,
            [model.weights.sha256(), weights.sha256()],
        ),
        (
            "config.json",
            3,
            [model.config.git_blob(), config.git_blob()],
        ),
    ] {
        let _ = std::fs::remove_dir_all(sandbox.cache());
        sandbox.origin.clear_faults();
        sandbox.origin.inject(Fault::FlipBit(offset).on(name));
        sandbox
            .try_pull("o/m")
            .fails(1, &[name, digests[0], digests[1]]);
        sandbox.assert_nothing_published();
    }
    sandbox.origin.clear_faults();
    model.assert_in(sandbox.pull("o/m"));
}

#[test]
fn passing_faults_end_in_the_right_bytes() {
    let faults = [
        Fault::CutAfter(5),
        Fault::CutAfter(700_000),
        Fault::StallAfter(5),
        Fault::Silence,
        Fault::Trickle(2),
        Fault::status(500),
        Fault::status(503),
        Fault::status(408),
        Fault::status(429),
    ];
    std::thread::scope(|scope| {
        for fault in faults {
            scope.spawn(|| {
                let mut sandbox = Sandbox::new();
                sandbox.set("MODELCACHE_STALL_TIMEOUT", "1s");
                let model = sandbox.model("o/m", 9 * MIB);
                sandbox
                    .origin
                    .inject(fault.clone().on(WEIGHTS).after(1).times(3));
                sandbox.origin.inject(fault.clone().on("/tree/").times(1));
                sandbox.origin.inject(fault.on("config.json").times(1));
                model.assert_in(sandbox.pull("o/m"));
            });
        }
    });
}

#[test]
fn lasting_faults_end_in_a_clear_error() {
    let cases = [
        (Fault::CutAfter(0), "broke the connection"),
        (Fault::StallAfter(5), "stalled"),
        (Fault::Silence, "did not answer"),
        (Fault::Trickle(50), "stalled"),
        (Fault::status(502), "answered 502"),
        (Fault::status(403), "refuses the link"),
        (Fault::status(418), "answered 418"),
        (
            Fault::Header("Content-Range", format!("bytes 1-9/{}", 9 * MIB)),
            "another range",
        ),
    ];
    std::thread::scope(|scope| {
        for (fault, cause) in cases {
            scope.spawn(move || {
                let sandbox = Sandbox::new().impatient();
                sandbox.model("o/m", 9 * MIB);
                sandbox.origin.inject(fault.on(WEIGHTS));
                let ran = sandbox
                    .try_pull("o/m")
                    .fails(1, &[WEIGHTS, cause, "check the"]);
                assert!(!ran.stderr.contains("SECRET"), "{}", ran.stderr);
                sandbox.assert_nothing_published();
            });
        }
    });
}

#[test]
fn a_link_that_always_cuts_still_gets_there_and_reads_little_twice() {
    let sandbox = Sandbox::new();
    let model = sandbox.model("o/m", 9 * MIB);
    sandbox.origin.inject(Fault::CutAfter(300_000).on(WEIGHTS));
    model.assert_in(sandbox.pull("o/m"));

    // On a busy machine, the end of a range may be late, and is then hedged.
    let ratio = sandbox.origin.bytes_sent_of(WEIGHTS) as f64 / model.weights.size() as f64;
    assert!(ratio <= 1.1, "the origin sent {ratio:.3} times the size");
}

#[test]
fn one_slow_connection_is_replaced_though_it_never_stalls() {
    let mut sandbox = Sandbox::new();
    sandbox.set("MODELCACHE_STALL_TIMEOUT", "1h");
    let model = sandbox.model("o/m", 9 * MIB);
    sandbox
        .origin
        .inject(Fault::Trickle(1000).on(WEIGHTS).times(1));
    model.assert_in(sandbox.pull("o/m"));
}

#[test]
fn a_429_is_waited_out_for_as_long_as_it_asks() {
    for (name, value) in [("RateLimit", "\"api\";r=0;t=4"), ("Retry-After", "4")] {
        let sandbox = Sandbox::new().impatient();
        let model = sandbox.model("o/m", MIB);
        sandbox.origin.inject(
            Fault::Status(429, vec![(name, value.into())])
                .on("/revision/")
                .times(1),
        );
        let ran = sandbox.try_pull("o/m");
        assert_says(&ran.stderr, &["429", "waiting 4 s"]);
        model.assert_in(ran.folder());
        let requests = sandbox.origin.requests();
        assert!(requests[1].at - requests[0].at >= Duration::from_secs(4));
    }
}

#[test]
fn an_origin_that_allows_few_connections_is_not_hammered() {
    let sandbox = Sandbox::new();
    let model = sandbox.model("o/m", 80 * MIB);
    sandbox.origin.behave(|it| {
        it.most_downloads = Some(3);
        it.bytes_per_second_per_connection = Some(40_000_000);
    });
    model.assert_in(sandbox.pull("o/m"));
    let refused = sandbox
        .origin
        .requests()
        .iter()
        .filter(|seen| seen.status == 429)
        .count();
    assert!((1..200).contains(&refused), "{refused}");
}

#[test]
fn a_hub_that_ignores_range_is_read_once() {
    let sandbox = Sandbox::new();
    let model = sandbox.model("o/m", 9 * MIB + 1);
    sandbox.origin.behave(|it| it.ranges = Ranges::Ignored);
    model.assert_in(sandbox.pull("o/m"));
    assert_eq!(sandbox.origin.bytes_sent_of(WEIGHTS), model.weights.size());
}

#[test]
fn every_page_of_a_listing_counts_and_a_broken_one_yields_nothing() {
    let sandbox = Sandbox::new();
    let files: Vec<_> = (0..250)
        .map(|index| {
            (
                format!("d{}/{index}", index % 7),
                Content::new(index.to_string()),
            )
        })
        .collect();
    sandbox.origin.push(
        "o/m",
        "main",
        &files
            .iter()
            .map(|(path, it)| (path.as_str(), it))
            .collect::<Vec<_>>(),
    );
    sandbox.origin.behave(|it| it.page_size = Some(20));
    let elsewhere = TestOrigin::start();
    let link = |target: &str| Fault::Header("Link", format!("<{target}>; rel=\"next\""));
    for (fault, cause) in [
        (Fault::status(500), "answered 500"),
        (link("?recursive=true&cursor=20"), "never ends"),
        (link(&elsewhere.endpoint()), "names no page"),
    ] {
        sandbox.origin.inject(fault.on("/tree/").after(2));
        sandbox.try_pull("o/m").fails(1, &[cause]);
        sandbox.assert_nothing_published();
        sandbox.origin.clear_faults();
    }
    assert_eq!(elsewhere.requests().len(), 0);

    let folder = sandbox.pull("o/m");
    assert_eq!(files_in(&folder).len(), 250);
    assert!(
        files
            .iter()
            .all(|(path, content)| content.is_in(&folder.join(path)))
    );
}

#[test]
fn a_branch_that_moves_mid_download_changes_nothing() {
    let sandbox = Sandbox::new();
    let model = sandbox.model("o/m", 9 * MIB);
    let hold = sandbox.origin.hold(WEIGHTS, 0);
    let mut pull = sandbox.spawn(&["pull", "o/m"]);
    eventually("the download is under way", || hold.waiting() > 0);
    sandbox.model("o/m", 8 * MIB);
    sandbox.origin.expire_links();
    drop(hold);
    model.assert_in(pull.finish().folder());
}

#[test]
fn an_error_page_with_status_200_costs_nothing_that_has_arrived() {
    let sandbox = Sandbox::new();
    let model = sandbox.model("o/m", 9 * MIB);
    sandbox
        .origin
        .inject(Fault::status(200).on(WEIGHTS).after(3).times(2));
    model.assert_in(sandbox.pull("o/m"));
    assert_one_copy(sandbox.origin.bytes_sent_of(WEIGHTS), model.weights.size());
}

#[test]
fn a_pull_that_has_a_copy_does_not_sit_out_a_long_429() {
    let sandbox = Sandbox::new();
    let model = sandbox.model("o/m", MIB);
    sandbox.pull("o/m");
    sandbox
        .origin
        .inject(Fault::Status(429, vec![("Retry-After", "280".into())]).on("/revision/"));
    let ran = sandbox.try_pull("o/m");
    assert_says(&ran.stderr, &["may be out of date"]);
    model.assert_in(ran.folder());
}

#[test]
fn a_large_file_comes_whole_in_long_ranges_through_cuts() {
    let sandbox = Sandbox::new();
    let content = Content::noise(1, 517 * MIB + 1);
    sandbox.origin.inject(
        Fault::CutAfter(3 * MIB as u64 + 5)
            .on("w.bin")
            .after(20)
            .times(9),
    );
    assert!(
        content.is_in(
            &sandbox
                .pull(&sandbox.origin.put("w.bin", &content))
                .join("w.bin")
        )
    );
    // On a busy machine, hedges may waste 4%. Starting the cut ranges again would waste 5.2%.
    let wasted = sandbox.origin.bytes_sent() - content.size();
    assert!(wasted <= content.size() / 20, "{wasted} bytes came twice");
}
