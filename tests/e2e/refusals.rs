//! A pull survives transient errors, in each service's own form. A permanent error is reported in
//! the origin's own words.

use std::time::{Duration, Instant, UNIX_EPOCH};

use crate::harness::*;

fn xml(status: u16, code: &str, message: &str) -> Reply {
    Reply::new(
        status,
        format!(
            "<?xml version=\"1.0\"?><Error><Code>{code}</Code><Message>{message}</Message></Error>"
        ),
    )
}

fn pull_from_s3(store: &Mock, more: &[(&str, &str)]) -> (Sandbox, Ran) {
    let sandbox = Sandbox::new().impatient();
    let ran = sandbox.pull_with(
        &[&[("AWS_ENDPOINT_URL", store.url.as_str())], more].concat(),
        &["s3://b/m"],
    );
    (sandbox, ran)
}

/// How long the origin throttles. It is longer than a failing origin is retried, in a resolve or in
/// a download with short timeouts.
const THROTTLED_FOR: Duration = Duration::from_secs(5);

#[test]
fn throttling_slows_a_listing_and_a_download_and_fails_neither() {
    let in_an_hour = UNIX_EPOCH.elapsed().unwrap().as_secs() + 3600;
    let forms = [
        xml(503, "SlowDown", "Please reduce your request rate."),
        xml(400, "Throttling", "Rate exceeded"),
        Reply::new(503, "").with("x-ms-error-code", "ServerBusy"),
        Reply::new(
            403,
            r#"{"error": {"code": 403, "errors": [{"reason": "rateLimitExceeded"}]}}"#,
        ),
        Reply::new(
            429,
            r#"{"errors": [{"code": "TOOMANYREQUESTS", "message": "Rate exceeded"}]}"#,
        )
        .with("x-ratelimit-reset", in_an_hour),
        Reply::new(403, r#"{"message": "API rate limit exceeded"}"#)
            .with("x-ratelimit-remaining", 0),
        Reply::new(503, "").with("retry-after", 1),
    ];
    let cases = forms
        .iter()
        .flat_map(|form| ["list-type", "GET /b/m/w.bin"].map(|stage| (form.clone(), stage)));
    at_once(
        cases.chain([(Reply::new(503, ""), "HEAD /b/m/w.bin")]),
        |(form, stage)| {
            let mut first = None;
            let store = Mock::serve(move |request| match request {
                _ if request.contains(stage)
                    && first.get_or_insert_with(Instant::now).elapsed() < THROTTLED_FOR =>
                {
                    form.clone()
                }
                _ if request.contains("list-type") => Reply::new(200, S3_LISTING),
                _ => Reply::file(request, b"weights"),
            });
            let (_sandbox, ran) = pull_from_s3(&store, &[]);
            assert_eq!(contents_of(ran.folder()), ["w.bin=weights"]);
            assert!(store.seen().len() < 15, "it was hammered");
        },
    );
}

#[test]
fn one_bad_answer_costs_nothing_that_has_arrived() {
    let statuses = [400, 401, 403, 404, 412, 416, 501].map(Fault::status);
    let others = [
        Fault::Saying(400, "<Error><Code>RequestTimeout</Code></Error>".into()),
        Fault::Status(200, vec![("ETag", "\"of an error page\"".into())]),
        Fault::Header("Content-Range", format!("bytes 1-9/{}", 9 * MIB)),
    ];
    at_once(statuses.into_iter().chain(others), |fault| {
        let sandbox = Sandbox::new();
        let content = Content::noise(1, 9 * MIB);
        sandbox.origin.inject(fault.on("w.bin").after(3).times(1));
        let report = sandbox
            .run(&[
                "pull",
                &sandbox.origin.put("w.bin", &content),
                "--output",
                "json",
            ])
            .succeeds()
            .json();
        assert_eq!(report["files"][0]["sha256"], content.sha256());
        assert_eq!(report["fetchedBytes"], content.size());
        let requests = sandbox.origin.requests();
        assert_eq!(
            requests.iter().filter(|it| it.method == "HEAD").count(),
            1,
            "it was resolved again"
        );
        assert!(
            requests
                .iter()
                .all(|it| it.method == "HEAD" || it.range.is_some())
        );
    });
}

#[test]
fn a_range_that_is_once_answered_with_the_whole_file_is_asked_for_again() {
    let content = Content::noise(1, 9 * MIB).read(0, 9 * MIB);
    let mut has_ignored = false;
    let server = Mock::serve(move |request| {
        match request.contains("bytes=8388608-") && !std::mem::replace(&mut has_ignored, true) {
            true => Reply::file("", &content),
            false => Reply::file(request, &content),
        }
    });
    Sandbox::new().pull(&format!("{}/w.bin", server.url));
    assert_eq!(
        server
            .seen()
            .iter()
            .filter(|request| request.contains("bytes=8388608-"))
            .count(),
        2
    );
}

#[test]
fn a_link_that_dies_without_a_refusal_is_replaced() {
    let pages = [
        Reply::new(500, ""),
        Reply::new(200, "<html>This link has expired</html>").with("etag", "\"page\""),
    ];
    at_once(pages, |page| {
        let content = Content::noise(1, 5 * MIB).read(0, 5 * MIB);
        let cdn = Mock::serve(move |request| {
            match request.contains("link=2") && !request.contains("bytes=0-") {
                true => page.clone(),
                false => Reply::file(request, &content),
            }
        });
        let mut links = 0;
        let site = Mock::serve(move |_| {
            links += 1;
            Reply::new(302, "").with("location", format!("{}/w?link={links}", cdn.url))
        });
        let report = Sandbox::new()
            .run(&["pull", &format!("{}/w.bin", site.url), "--output", "json"])
            .succeeds()
            .json();
        assert_eq!(report["fetchedBytes"], 5 * MIB);
    });
}

#[test]
fn a_server_whose_links_serve_once_is_asked_for_each_range() {
    let content = Content::noise(1, 24 * MIB).read(0, 24 * MIB);
    let mut unused = std::collections::HashSet::new();
    let server = Mock::serve(move |request| match request.split(' ').nth(1).unwrap() {
        "/w.bin" => {
            let link = format!("/once/{}", fastrand::u64(..));
            unused.insert(link.clone());
            Reply::new(302, "").with("location", link)
        }
        link if unused.remove(link) => Reply::file(request, &content),
        _ => Reply::new(403, ""),
    });
    let report = Sandbox::new()
        .run(&["pull", &format!("{}/w.bin", server.url), "--output", "json"])
        .succeeds()
        .json();
    assert_eq!(report["fetchedBytes"], 24 * MIB);
}

#[test]
fn a_bucket_that_fails_every_head_is_read_by_get() {
    let store = Mock::s3(|request| {
        if request.starts_with("HEAD") {
            Reply::new(500, "")
        } else {
            Reply::file(request, b"w")
        }
    });
    let (_sandbox, ran) = pull_from_s3(&store, &[("AWS_REGION", "r")]);
    assert_eq!(contents_of(ran.folder()), ["w.bin=w"]);
}

#[test]
fn a_registrys_token_is_renewed_though_its_expiry_comes_with_no_challenge() {
    let weights = Content::new("weights");
    let layer = json!({
        "digest": format!("sha256:{}", weights.sha256()),
        "size": 7,
        "annotations": { "org.opencontainers.image.title": "w.bin" },
    });
    let mut tokens = 0;
    let realm = Mock::start(move |_| {
        tokens += 1;
        (
            200,
            json!({ "token": format!("token-{tokens}") }).to_string(),
        )
    });
    let registry = Mock::serve(move |request| match request {
        _ if !request.contains("Bearer") => Reply::new(401, "").with(
            "www-authenticate",
            format!("Bearer realm=\"{}\"", realm.url),
        ),
        _ if request.contains("/manifests/") => {
            Reply::new(200, json!({ "layers": [layer] }).to_string())
        }
        _ if request.contains("token-2") => Reply::new(
            403,
            concat!(
                r#"{"errors": [{"code": "DENIED", "#,
                r#""message": "Your authorization token has expired."}]}"#,
            ),
        ),
        _ => Reply::file(request, b"weights"),
    });
    let sandbox = Sandbox::new();
    assert_eq!(
        contents_of(sandbox.pull(&format!("{}/m", registry.url.replace("http", "oci")))),
        ["w.bin=weights"]
    );
}

#[test]
fn a_buckets_refusal_has_its_reason_and_a_remedy_that_fits_and_no_secret() {
    let keys = [
        ("AWS_ACCESS_KEY_ID", "my-key-id"),
        ("AWS_SECRET_ACCESS_KEY", "my-secret"),
        ("AWS_SESSION_TOKEN", "my/session+token"),
    ];
    let cases = [
        (
            403,
            "RequestTimeTooSkewed",
            "The difference is too large",
            "set this machine's clock",
        ),
        (
            403,
            "InvalidObjectState",
            "The operation is not valid for the storage class",
            "restore the object",
        ),
        (
            400,
            "ExpiredToken",
            "The provided token has expired",
            "give new ones",
        ),
        (
            403,
            "AccessDenied",
            "The user is not authorized to perform kms:Decrypt",
            "KMS key",
        ),
        (
            403,
            "AuthorizationFailure",
            "This request is not authorized",
            "firewall",
        ),
        (
            403,
            "AccessDenied",
            "Access Denied",
            "may list and read there",
        ),
        (
            500,
            "InternalError",
            "We encountered an internal error",
            "check the origin",
        ),
    ];
    at_once(cases, |(status, code, message, remedy)| {
        let refusal = xml(
            status,
            code,
            &format!("{message} for my-key-id with my/session+token"),
        );
        let store = Mock::s3(move |request| {
            if request.starts_with("HEAD") {
                Reply::file(request, b"w")
            } else {
                refusal.clone()
            }
        });
        let ran = pull_from_s3(&store, &keys)
            .1
            .fails(1, &[code, message, remedy]);
        assert!(
            keys.iter().all(|(_, secret)| !ran.stderr.contains(secret)),
            "{}",
            ran.stderr
        );
    });
}

#[test]
fn the_hubs_refusal_has_its_reason_and_a_remedy_that_fits() {
    let fine_grained =
        "Please enable access to public gated repositories in your fine-grained token settings.";
    for (status, code, message, remedy) in [
        (403, "", fine_grained, "in its settings"),
        (
            403,
            "",
            "Access to this resource is disabled.",
            "no token helps",
        ),
        (
            403,
            "GatedRepo",
            "Your request is awaiting a review from the repo authors.",
            "wait until",
        ),
        (
            401,
            "",
            "Invalid credentials in Authorization header",
            "a token that is valid",
        ),
        (
            402,
            "EgressLimitReached",
            "The limit is reached — upgrade.",
            "allowance",
        ),
    ] {
        let sandbox = Sandbox::new();
        sandbox.model("o/m", MIB);
        let headers = vec![
            ("X-Error-Code", code.into()),
            ("X-Error-Message", format!("{message} (hf_mine_alone)")),
        ];
        sandbox
            .origin
            .inject(Fault::Status(status, headers).on("/revision/"));
        let ran = sandbox
            .pull_with(&[("HF_TOKEN", "hf_mine_alone")], &["o/m"])
            .fails(1, &[message, remedy]);
        assert!(!ran.stderr.contains("hf_mine_alone"));
    }
}

#[test]
fn a_real_stores_expired_signature_is_named_and_not_shown() {
    let sandbox = Sandbox::new();
    let minio = sandbox.site().minio(&[]);
    minio.upload(&[("w.bin", &Content::new("w"))]);
    let script = "import boto3, botocore.config as c\n\
        print(boto3.client('s3', config=c.Config(signature_version='s3v4'))\
        .generate_presigned_url('get_object', {'Bucket': 'models', 'Key': 'w.bin'}, 1))";
    let url = sandbox
        .spawn_with(&minio.access(), "kserve-python", &["-c", script])
        .finish()
        .succeeds()
        .stdout;
    let ran = eventually_some("it has expired", || {
        Some(sandbox.pull_with(&[], &[&url])).filter(|ran| ran.code != Some(0))
    });
    let ran = ran.fails(1, &["Request has expired", "give a new one"]);
    assert!(!ran.stderr.contains(url.trim().rsplit('=').next().unwrap()));
}
