//! Cold files: what a client gets while it waits.

use std::time::Duration;

use super::*;

/// The clients' own limit is 10 s. This one still leaves a busy machine some seconds.
const IMPATIENT: [(&str, &str); 2] = [
    ("HF_HUB_DOWNLOAD_TIMEOUT", "8"),
    ("HF_HUB_ETAG_TIMEOUT", "8"),
];
const LONGER_THAN_THAT: Duration = Duration::from_secs(11);

#[test]
fn a_slow_hub_times_out_no_client_before_or_during_a_file() {
    let cases = [
        ("/revision/", Fault::Late(LONGER_THAN_THAT), "20Mi"),
        ("Q4_K_M", Fault::Late(LONGER_THAN_THAT), "20Mi"),
        // A piece of 2 MiB then takes 11 s.
        ("Q4_K_M", Fault::Trickle(190_000), "20Mi"),
        ("Q4_K_M", Fault::Trickle(380_000), "1Mi"),
    ];
    at_once(cases, |(path, fault, limit)| {
        let sandbox = Sandbox::new();
        let published = sandbox.publish_for_clients();
        let is_trickle = matches!(fault, Fault::Trickle(_));
        // The first range of a trickled file is quick, so that the wait comes in the body.
        sandbox
            .origin
            .inject(fault.on(path).after(is_trickle.into()));
        let endpoint = sandbox.endpoint(&["--hub-limit", limit, "--range-size", "2Mi"]);

        let mut python = endpoint.begin(
            &IMPATIENT,
            "hf",
            &["download", GGUF_REPO, "c-Q4_K_M.gguf", "--local-dir", "got"],
        );
        let mut llama = endpoint.begin(&[], "sh", &["-c", LLAMA_CLI]);
        let log = python.finish().succeeds().stderr.to_lowercase();
        assert!(
            !log.contains("timed out") && !log.contains("retry"),
            "{log}"
        );
        assert!(
            published
                .gguf
                .is_in(sandbox.path("got/c-Q4_K_M.gguf").as_ref())
        );
        llama.finish().succeeds();
    });
}

#[test]
fn a_small_range_neither_waits_for_a_cold_shard_nor_fetches_it() {
    let sandbox = Sandbox::new();
    let (_, weights) = weights_in(&sandbox, "o/m", 40 * MIB);
    let endpoint = sandbox.endpoint(&[]);
    let hold = sandbox.origin.hold_byte(WEIGHTS, 5 * MIB as u64);
    let read_ranges = || {
        for (range, start, length) in [
            ("0-100000", 0, 100_001),
            ("0-0", 0, 1),
            ("-8", 40 * MIB - 8, 8),
            ("20000000-20000099", 20_000_000, 100),
        ] {
            let answer = endpoint.curl(FILE, &["--range", range]);
            let stated = format!(
                "content-range: bytes {start}-{}/{}",
                start + length - 1,
                40 * MIB
            );
            assert_says(
                &answer.headers,
                &["206 ", &stated, "x-repo-commit", weights.sha256()],
            );
            assert!(answer.is_complete && answer.body == weights.read(start as u64, length));
        }
    };
    read_ranges();
    assert_eq!(sandbox.origin.bytes_sent(), 100_110);

    // The same holds while another client's download is stuck.
    let file = sandbox.path("whole");
    let whole = endpoint.begin_curl(FILE, &file, &[]);
    await_bytes_in(&file, 3 * MIB);
    read_ranges();
    drop(hold);
    Answer::of(whole, &file).assert_is(&weights);
    read_ranges();
}

#[test]
fn a_client_that_fetches_in_chunks_or_resumes_gets_the_file_from_one_download() {
    let sandbox = Sandbox::new();
    let (chunked, weights) = weights_in(&sandbox, "o/chunked", 30 * MIB);
    let endpoint = sandbox.endpoint(&[]);
    at_once([2, 0, 1], |index| {
        let start = index * 10 * MIB;
        let answer = endpoint.curl(
            &chunked,
            &["--range", &format!("{start}-{}", start + 10 * MIB - 1)],
        );
        assert!(answer.is_complete && answer.body == weights.read(start as u64, 10 * MIB));
    });
    assert_eq!(
        endpoint
            .server
            .metric(r#"modelcache_hub_files_total{source="passthrough"}"#),
        0
    );

    let (resumed, weights) = weights_in(&sandbox, "o/resumed", 5 * MIB);
    let file = sandbox.write("resumed", weights.read(0, 3 * MIB + 1));
    endpoint
        .begin_curl(&resumed, &file, &["--continue-at", "-"])
        .finish()
        .succeeds();
    assert!(weights.is_in(file.as_ref()));
}

#[test]
fn the_real_client_starts_a_file_of_more_than_50_gb() {
    let sandbox = Sandbox::new();
    let weights = Content::unhashed_zeros(51_000_000_000, sandbox.path("sparse").as_ref());
    sandbox.origin.push("o/m", "main", &[(WEIGHTS, &weights)]);
    let _hold = sandbox.origin.hold(WEIGHTS, 32 * MIB as u64);
    let endpoint = sandbox.endpoint(&["--hub-limit", "1Gi"]);

    let mut client = endpoint.begin_download(&["o/m", "--local-dir", "got"]);
    eventually("the client has written 30 MiB", || {
        assert!(!client.has_ended(), "{}", client.stderr());
        !sandbox
            .shell("find . -name '*.incomplete' -size +29M")
            .is_empty()
    });
}
