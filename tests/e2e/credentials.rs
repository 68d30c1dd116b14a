//! Keys, logins on disk, and identities that are exchanged for keys. Every token service here is
//! the test's own.

use std::time::{Duration, SystemTime};

use crate::harness::*;

fn from_now(seconds: u64) -> String {
    humantime::format_rfc3339_seconds(SystemTime::now() + Duration::from_secs(seconds)).to_string()
}

fn filled(sandbox: &Sandbox, size: usize) -> (Backend<'_>, Content) {
    let minio = sandbox.site().minio(&[]);
    let content = Content::noise(1, size);
    minio.upload(&[("m/w.bin", &content)]);
    (minio, content)
}

#[test]
fn wrong_keys_are_named_and_never_shown_and_a_stored_profile_works() {
    let sandbox = Sandbox::new();
    let (minio, _) = filled(&sandbox, 99);
    let pull = |more: &[(&str, &str)]| {
        sandbox.pull_with(
            &[&[("AWS_ENDPOINT_URL", minio.url.as_str())], more].concat(),
            &["s3://models/m"],
        )
    };
    pull(&[]).fails(1, &["refuses access (403", "give credentials"]);
    pull(&MINIO_KEYS[..1]).fails(
        2,
        &["AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY go together"],
    );
    let wrong = pull(&[MINIO_KEYS[0], ("AWS_SECRET_ACCESS_KEY", "hunter2-hunter2")])
        .fails(1, &["SignatureDoesNotMatch"]);
    assert!(!wrong.stderr.contains("hunter2") && !wrong.stderr.contains(MINIO_KEYS[0].1));

    let profile = format!(
        "\u{feff}[work]\r\naws_access_key_id = {}\r\naws_secret_access_key = {}\r\n",
        MINIO_KEYS[0].1, MINIO_KEYS[1].1
    );
    pull(&[
        (
            "AWS_SHARED_CREDENTIALS_FILE",
            &sandbox.write("profiles", profile),
        ),
        ("AWS_PROFILE", "work"),
    ])
    .succeeds();
}

#[test]
fn a_web_identity_is_renewed_in_the_middle_of_a_download_and_only_at_the_token_service() {
    let sandbox = Sandbox::new();
    let (minio, content) = filled(&sandbox, 12 * MIB);
    let service = Mock::start(|_| {
        let keys = format!(
            "<AccessKeyId>{}</AccessKeyId><SecretAccessKey>{}</SecretAccessKey><SessionToken/>",
            MINIO_KEYS[0].1, MINIO_KEYS[1].1
        );
        let outcome = format!(
            "<Credentials>{keys}<Expiration>{}</Expiration></Credentials>",
            from_now(3)
        );
        (
            200,
            format!(
                "<R><AssumeRoleWithWebIdentityResult>{outcome}\
                 </AssumeRoleWithWebIdentityResult></R>"
            ),
        )
    });
    let token = sandbox.write("token", "first-token\n");
    let identity = [
        ("AWS_ENDPOINT_URL", minio.url.as_str()),
        ("AWS_ROLE_ARN", "arn:role"),
        ("AWS_WEB_IDENTITY_TOKEN_FILE", &token),
    ];
    sandbox
        .pull_with(
            &identity,
            &["s3://models/m", "--allowed-origins", &minio.url],
        )
        .fails(
            1,
            &["https://sts.us-east-1.amazonaws.com is not among the allowed origins"],
        );

    // The daemon has no credentials of its own, and asks the control plane again.
    let lender = Sandbox::new().with_variables(
        &sandbox,
        &[&identity[..], &[("AWS_ENDPOINT_URL_STS", &service.url)]].concat(),
    );
    let control_plane = lender.control_plane();
    let daemon = sandbox.daemon_with(&control_plane, "n", &["--origin-bandwidth", "1M"]);
    control_plane.assign("m", "s3://models/m", "default");
    eventually("it has begun", || {
        crate::crashes::pieces_kept(sandbox.path("n").as_ref()) > 0
    });
    sandbox.write("token", "second-token\n");
    assert!(content.is_in(format!("{}/w.bin", daemon.ensure(json!({ "name": "m" }))).as_ref()));
    let seen = service.seen();
    assert_says(
        &seen[0],
        &[
            "Action=AssumeRoleWithWebIdentity",
            "RoleArn=arn%3Arole",
            "WebIdentityToken=first-token",
        ],
    );
    assert_says(seen.last().unwrap(), &["WebIdentityToken=second-token"]);
    assert!(!daemon.process.stderr().contains("ERROR"));
}

#[test]
fn the_machines_own_identity_is_used_only_when_asked_for() {
    let sandbox = Sandbox::new();
    let (minio, _) = filled(&sandbox, 99);
    let machine = Mock::start(|request| match request.split(' ').nth(1).unwrap() {
        path if path.ends_with("/role") => {
            let keys = json!({
                "AccessKeyId": MINIO_KEYS[0].1,
                "SecretAccessKey": MINIO_KEYS[1].1,
                "Token": "",
                "Expiration": from_now(3600),
            });
            (200, keys.to_string())
        }
        _ => (200, "role".into()),
    });
    let usual = [
        ("AWS_ENDPOINT_URL", minio.url.as_str()),
        ("AWS_EC2_METADATA_SERVICE_ENDPOINT", &machine.url),
    ];
    sandbox
        .pull_with(&usual, &["s3://models/m"])
        .fails(1, &["refuses access"]);
    assert_eq!(machine.seen(), [""; 0]);
    sandbox
        .pull_with(
            &[&usual[..], &[("MODELCACHE_INSTANCE_IDENTITY", "true")]].concat(),
            &["s3://models/m"],
        )
        .succeeds();
}

/// Pulls from a mock that grants tokens and refuses everything else, and returns all the requests
/// that it got.
fn exchange(
    sandbox: &Sandbox,
    uri: &str,
    variables: impl Fn(&str) -> Vec<(&'static str, String)>,
) -> String {
    let service = Mock::start(|request| match request {
        _ if request.contains(":generateAccessToken") => {
            (200, json!({ "accessToken": "impersonated" }).to_string())
        }
        _ if request.starts_with("POST") => (
            200,
            json!({ "access_token": "granted", "expires_in": 3599 }).to_string(),
        ),
        _ => (403, String::new()),
    });
    let variables = variables(&service.url);
    let variables: Vec<_> = variables
        .iter()
        .map(|(name, value)| (*name, value.as_str()))
        .collect();
    sandbox
        .pull_with(&variables, &[uri, "--allowed-origins", "127.0.0.1"])
        .fails(1, &["refuses access"]);
    service.seen().concat()
}

#[test]
fn google_and_entra_identities_become_bearer_tokens() {
    let sandbox = Sandbox::new();
    let token = sandbox.write("token", "of-the-pod\n");
    let google = |login: &dyn Fn(&str) -> Value| {
        exchange(&sandbox, "gs://b", |url| {
            vec![
                ("STORAGE_EMULATOR_HOST", url.into()),
                (
                    "GOOGLE_APPLICATION_CREDENTIALS",
                    sandbox.write("login", login(url).to_string()),
                ),
            ]
        })
    };
    let user = google(&|url| {
        json!({
            "type": "authorized_user",
            "client_id": "c",
            "client_secret": "s",
            "refresh_token": "r",
            "token_uri": url,
        })
    });
    assert_says(&user, &["refresh_token=r", "authorization: Bearer granted"]);
    let federated = google(&|url| {
        let impersonation = format!("{url}/me:generateAccessToken");
        json!({
            "type": "external_account",
            "audience": "pool",
            "token_url": url,
            "service_account_impersonation_url": impersonation,
            "credential_source": { "file": token },
        })
    });
    assert_says(
        &federated,
        &[
            "subject_token=of-the-pod&audience=pool",
            "Bearer granted",
            "Bearer impersonated",
        ],
    );
    let key = sandbox
        .spawn_program("openssl", &["genrsa", "2048"])
        .finish()
        .succeeds()
        .stdout;
    let account = google(&|_| {
        json!({
            "type": "service_account",
            "private_key": key,
            "private_key_id": "k",
            "client_email": "me@example.com",
        })
    });
    assert!(
        account.contains("authorization: Bearer ey") && !account.contains("POST"),
        "{account}"
    );

    for (name, value, sent) in [
        ("AZ_CLIENT_SECRET", "s", "client_secret=s"),
        (
            "AZURE_FEDERATED_TOKEN_FILE",
            &token,
            "client_assertion=of-the-pod",
        ),
    ] {
        let seen = exchange(&sandbox, "az://c", |url| {
            let usual = [
                ("AZURE_STORAGE_ENDPOINT", url),
                ("AZURE_AUTHORITY_HOST", url),
                ("AZURE_STORAGE_ACCOUNT", "a"),
                ("AZURE_CLIENT_ID", "c"),
                ("AZURE_TENANT_ID", "t"),
                (name, value),
            ];
            usual.map(|(name, value)| (name, value.into())).into()
        });
        assert_says(
            &seen,
            &[
                "POST /t/oauth2/v2.0/token",
                sent,
                "authorization: Bearer granted",
            ],
        );
    }
}

#[test]
fn kserves_headers_go_to_their_own_host_alone() {
    let sandbox = Sandbox::new();
    let url = sandbox.origin.put("w.bin", &Content::new("x"));
    for (host, expected) in [
        ("elsewhere.example", None),
        ("127.0.0.1", Some("Bearer t".into())),
    ] {
        sandbox
            .pull_with(
                &[
                    ("https-host", host),
                    ("headers", r#"{"Authorization": "Bearer t"}"#),
                ],
                &[&url],
            )
            .succeeds();
        assert_eq!(
            sandbox.origin.requests().pop().unwrap().authorization,
            expected
        );
    }
}

/// These settings must not cause a panic. A tenant writes them, and a panic would end the control
/// plane for everyone.
#[test]
fn outlandish_settings_are_errors() {
    let sandbox = Sandbox::new();
    let store = Mock::start(|_| (404, String::new()));
    let pull = |uri: &str, variables: &[(&str, &str)]| {
        sandbox.pull_with(variables, &[uri, "--allowed-origins", "127.0.0.1"])
    };
    pull("s3://b/m", &[("AWS_REGION", "xn--a")]).fails(2, &["is no region"]);
    let sas = format!("sig={}", "a".repeat(70_000));
    pull(
        "az://container/m",
        &[
            ("AZURE_STORAGE_ACCOUNT_NAME", "account"),
            ("AZURE_STORAGE_ENDPOINT", &store.url),
            ("AZURE_STORAGE_SAS_TOKEN", &sas),
        ],
    )
    .fails(2, &["longer than 20 KiB"]);
}
