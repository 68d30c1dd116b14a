//! Requests that are malformed, too large or too many, and wrong flags.

use std::net::TcpStream;

use super::*;

#[test]
fn bad_paths_ranges_and_bodies_are_refused_with_their_cause() {
    let sandbox = Sandbox::new();
    let (_, weights) = weights_in(&sandbox, "o/m", MIB);
    let endpoint = sandbox.endpoint(&[]);
    let file = |path: &str| format!("/o/m/resolve/main/{path}");
    let upload = format!("@{}", sandbox.write("upload", vec![b'x'; 4 * MIB]));
    for (path, more, status, cause) in [
        (file("../../../../etc/passwd"), &[][..], 400, ".."),
        (file(&"a/".repeat(600)), &[], 400, "bytes"),
        (file("a%0d%0aSet-Cookie:%20x"), &[], 400, "control"),
        (file(&"a".repeat(20_000)), &[], 431, "16 kib"),
        (FILE.into(), &["--range", "0-1,5-6"], 416, "one range"),
        (
            FILE.into(),
            &["--range", "1048576-"],
            416,
            "bytes */1048576",
        ),
        (
            FILE.into(),
            &["-X", "PUT", "--data-binary", &upload],
            405,
            "only reads",
        ),
        (
            "/api/models/o/m/paths-info/main".into(),
            &["--data-binary", &upload],
            413,
            "1,000 paths",
        ),
    ] {
        let answer = endpoint.curl(&path, more);
        answer.assert_refuses(status, &[cause]);
        assert!(!answer.headers.contains("\nset-cookie"));
    }
    assert_eq!(sandbox.origin.bytes_sent(), 0);
    endpoint
        .curl(FILE, &["--range", "5-", "-H", "If-Range: \"other\""])
        .assert_is(&weights);
}

#[cfg(target_os = "linux")]
#[test]
fn one_caller_runs_out_of_connections_and_of_questions_and_another_does_not() {
    let sandbox = Sandbox::new();
    let (_, weights) = weights_in(&sandbox, "o/m", MIB);
    let endpoint = sandbox.endpoint(&[]);
    let other = ["--interface", "127.0.0.2"];

    let address = endpoint.url.trim_start_matches("http://");
    let connections: Vec<_> = (0..512)
        .map(|_| TcpStream::connect(address).unwrap())
        .collect();
    endpoint
        .await_status(429, FILE, &[])
        .assert_refuses(429, &["connections, which is the limit"]);
    endpoint.curl(FILE, &other).assert_is(&weights);
    drop(connections);
    endpoint.await_status(200, FILE, &[]);

    let mut round = 0;
    eventually("it is refused", || {
        round += 1;
        let urls = format!("{}/api/models/o/missing-{round}-[1-600]", endpoint.url);
        let answers = sandbox.shell(&format!("curl -s --parallel --parallel-max 16 '{urls}'"));
        answers.contains("new questions for the Hub")
    });
    endpoint.curl(FILE, &[]).assert_is(&weights);
    assert_eq!(endpoint.curl("/api/models/o/missing", &other).status, 404);
}

#[test]
fn a_throttled_caller_does_not_pause_a_models_download_or_a_caller_with_a_token() {
    let sandbox = Sandbox::new();
    let model = sandbox.model("o/m", MIB);
    let (path, weights) = weights_in(&sandbox, "o/other", MIB);
    let endpoint = sandbox.endpoint(&[]);
    sandbox
        .origin
        .behave(|behavior| behavior.throttles_for = Some(590));
    assert_eq!(endpoint.curl(FILE, &[]).status, 429);
    sandbox
        .origin
        .behave(|behavior| behavior.throttles_for = None);

    endpoint.server.cache("m", 1);
    model.assert_in(endpoint.server.hit(json!({ "name": "m" })));
    endpoint
        .curl(&path, &["--oauth2-bearer", "hf_own"])
        .assert_is(&weights);
    assert_eq!(endpoint.curl(FILE, &[]).status, 429);
}

#[test]
fn an_open_address_and_an_endpoint_that_would_ask_itself_are_refused() {
    let mut sandbox = Sandbox::new();
    let host = own_loopback();
    let serve = |sandbox: &Sandbox, address: &str| {
        sandbox.run(&[
            "serve",
            "--listen",
            &format!("{host}:0"),
            "--hub-listen",
            address,
        ])
    };
    serve(&sandbox, ":0").fails(2, &["no TLS", "--insecure"]);
    let taken = sandbox.origin.endpoint().replace("http://", "");
    serve(&sandbox, &taken).fails(2, &["choose another --hub-listen"]);

    sandbox.set("HF_ENDPOINT", &format!("http://{host}:17072/"));
    serve(&sandbox, &format!("{host}:17072")).fails(2, &["would ask itself"]);
}
