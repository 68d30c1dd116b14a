//! What a tenant, a caller or an origin can make a server hold: patterns, listings, answers,
//! requests and connections.

use std::{
    io::{ErrorKind, Read},
    net::TcpStream,
};

use futures::{
    StreamExt,
    stream::{self, FuturesUnordered},
};
use tonic::transport::Channel;
use tower::ServiceExt;

use crate::harness::*;

const COMMIT: &str = "1111111111111111111111111111111111111111";

fn peak_mib(process: &Process) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{}/status", process.id())).unwrap();
    let line = status
        .lines()
        .find(|line| line.starts_with("VmHWM"))
        .unwrap();
    line.split_whitespace()
        .nth(1)
        .unwrap()
        .parse::<u64>()
        .unwrap()
        >> 10
}

/// A Hub whose listing has these names on each page, and never ends.
fn endless_hub(names: impl Fn(usize) -> Vec<String> + Send + 'static) -> Mock {
    let mut page = 0;
    Mock::serve(move |request| {
        if !request.contains("/tree/") {
            return Reply::new(200, json!({ "sha": COMMIT }).to_string());
        }
        page += 1;
        let entry =
            |name| format!(r#"{{"type":"file","path":"{name}","oid":"{COMMIT}","size":1}}"#);
        let entries: Vec<_> = names(page).into_iter().map(entry).collect();
        Reply::new(200, format!("[{}]", entries.join(",")))
            .with("link", format!("<?cursor={page}>; rel=\"next\""))
    })
}

#[test]
fn patterns_that_take_too_long_to_match_are_refused_and_hold_up_no_other_model() {
    let sandbox = Sandbox::new();
    let content = Content::new("x");
    let folder = vec!["a".repeat(240); 4].join("/");
    let names: Vec<_> = (0..100)
        .map(|number| format!("{folder}/{number}"))
        .collect();
    let files: Vec<_> = names.iter().map(|name| (name.as_str(), &content)).collect();
    sandbox.origin.push("o/long", "main", &files);
    sandbox.model("o/m", MIB);

    let serve = sandbox.server(&["serve"]);
    let patterns: Vec<_> = (0..200)
        .map(|number| format!("*{}b{number}*", "?".repeat(480)))
        .collect();
    serve.assign_spec(
        "long",
        json!({ "source": "o/long", "include": patterns, "nodeGroups": ["default"] }),
    );
    serve.cache("m", 1);
    assert_says(
        &serve.await_condition("long", "Stalled=True/InvalidSpec"),
        &["50,000 comparisons", "fewer or shorter patterns"],
    );
}

#[test]
fn a_message_stays_short_whatever_it_repeats() {
    let sandbox = Sandbox::new();
    sandbox.model("o/m", MIB);
    let patterns: Vec<_> = (0..100)
        .map(|number| format!("--include={number}{}", "x".repeat(1000)))
        .collect();
    let mut args = vec!["pull", "o/m"];
    args.extend(patterns.iter().map(String::as_str));
    let ran = sandbox
        .run(&args)
        .fails(1, &["the filter", "choose among names like"]);
    assert!(ran.stderr.len() < 10_000, "{}", ran.stderr.len());
}

#[test]
fn endless_listings_are_refused_by_their_bytes_however_many_run_at_once() {
    let mut sandbox = Sandbox::new();
    let long = "x".repeat(100_000);
    let hub = endless_hub(move |page| {
        (0..40)
            .map(|number| format!("{page}-{number}{long}"))
            .collect()
    });
    sandbox.set("HF_ENDPOINT", &hub.url);
    let control_plane = sandbox.control_plane();
    let names = ["a", "b", "c", "d", "e", "f"];
    for name in names {
        let spec =
            json!({ "source": format!("o/{name}"), "include": ["*.json"], "nodeGroups": ["g"] });
        control_plane.assign_spec(name, spec);
    }

    let refusal = eventually_some("one has reached its own limit", || {
        let refusal_of =
            |name: &&str| condition(&control_plane.model(name), "Stalled=True/TooManyFiles");
        names.iter().find_map(refusal_of)
    });
    assert_says(&refusal, &["128 MiB of names", "name a smaller part"]);
    // Six listings at their own limit would take 768 MiB.
    if cfg!(target_os = "linux") {
        assert!(peak_mib(&control_plane.process) < 600);
    }
}

#[test]
fn an_answer_or_a_validator_beyond_its_limit_is_refused() {
    let sandbox = Sandbox::new();
    let hub = endless_hub(|_| vec!["x".repeat(17 * MIB)]);
    sandbox
        .pull_with(&[("HF_ENDPOINT", &hub.url)], &["o/m"])
        .fails(1, &["an answer of more than 16.0 MiB"]);

    let etag = format!("\"{}\"", "e".repeat(2000));
    let site = Mock::serve(move |request| Reply::file(request, b"weights").with("etag", &etag));
    sandbox
        .try_pull(&format!("{}/w.bin", site.url))
        .fails(1, &["an ETag or a version of more than 1,024 bytes"]);
    sandbox.assert_nothing_published();
}

#[test]
fn an_artifact_with_too_many_layers_is_refused_before_any_is_read() {
    let sandbox = Sandbox::new();
    let layer = json!({ "digest": format!("sha256:{}", "0".repeat(64)), "size": 1 });
    let manifest = json!({ "layers": vec![layer; 20_001] }).to_string();
    let registry = Mock::start(move |_| (200, manifest.clone()));
    let uri = format!("{}/o/m:1", registry.url.replace("http://", "oci://"));
    sandbox
        .try_pull(&uri)
        .fails(1, &["more than 20,000 layers"]);
    assert!(
        registry
            .seen()
            .iter()
            .all(|request| !request.contains("/blobs/"))
    );
}

#[test]
fn unfinished_requests_are_refused_beyond_their_budget_and_keep_out_no_small_one() {
    let sandbox = Sandbox::new();
    sandbox.model("o/m", MIB);
    let serve = sandbox.server(&["serve"]);
    serve.cache("m", 1);

    let runtime = tokio::runtime::Runtime::new().unwrap();
    let endpoint = Channel::from_shared(format!("http://{}", serve.address)).unwrap();
    let channel = runtime.block_on(endpoint.connect()).unwrap();
    let claimed_bytes = (4 * MIB as u32 - 100).to_be_bytes();
    let start = bytes::Bytes::from([&[0], &claimed_bytes[..], &vec![0; 3 * MIB]].concat());
    let send_unfinished = |_| {
        let chunks =
            stream::iter([Ok::<_, std::io::Error>(start.clone())]).chain(stream::pending());
        let request = axum::http::Request::post("/modelcache.v1.NodeCache/Lookup")
            .header("content-type", "application/grpc")
            .body(tonic::body::Body::new(axum::body::Body::from_stream(
                chunks,
            )));
        runtime.spawn(channel.clone().oneshot(request.unwrap()))
    };
    let mut calls: FuturesUnordered<_> = (0..100).map(send_unfinished).collect();

    // The budget for large calls has room for 42 of them.
    for _ in 0..58 {
        let refusal = runtime.block_on(calls.next()).unwrap().unwrap().unwrap();
        assert_eq!(refusal.headers()["grpc-status"], "8");
    }
    serve.hit(json!({ "name": "m" }));
}

#[test]
#[cfg(target_os = "linux")]
fn idle_connections_make_way_for_callers_and_never_take_the_descriptors_of_files() {
    let sandbox = Sandbox::new();
    let model = sandbox.model("o/m", MIB);
    let serve = sandbox.server_of("prlimit", &["--nofile=200:200", BINARY, "serve"]);

    let idle: Vec<_> = (0..200)
        .map(|_| TcpStream::connect(&serve.address).unwrap())
        .collect();
    serve.cache("m", 1);
    model.assert_in(serve.hit(json!({ "name": "m" })));

    let mut oldest = &idle[0];
    oldest.set_nonblocking(true).unwrap();
    let outcome = oldest.read(&mut [0]).map_err(|error| error.kind());
    assert!(
        matches!(outcome, Ok(0) | Err(ErrorKind::ConnectionReset)),
        "{outcome:?}"
    );
}
